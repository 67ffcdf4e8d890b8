"""Export a model as one ONNX file that maps uint8 images to calibrated outputs, and verify it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from steadfit.core.io import read_json, write_bytes
from steadfit.formats.arrays import load_rows
from steadfit.models.head import get_output_dtype
from steadfit.models.inference import FEATURES_VALUE_NAME, LOGITS_VALUE_NAME, InferenceModel
from steadfit.models.onnx.graph import GraphBuilder, make_value_info, serialize_onnx_model
from steadfit.models.ood import OOD_EPSILON, SQUARED_NORM_EXPONENT, OodDetector, load_ood_detector
from steadfit.runtime.checksum import embed_checksum
from steadfit.runtime.errors import SteadfitError, summarize_error
from steadfit.runtime.metadata import METADATA_KEY, ONNX_INPUT_NAME, ModelMetadata
from steadfit.runtime.onnx_session import create_onnx_session
from steadfit.runtime.postprocess import Calibration
from steadfit.tasks import Task, get_task_type

# In probability, or in target standard deviations. It is far above float32's rounding error.
EXPORT_TOLERANCE = 1e-3
_DISABLE_EXPORT_HINT = "To skip the export, set `export: []` in params.yaml (`-S 'export=[]'`)."


def export_model(model: InferenceModel, project_root: Path) -> None:
    """Write models/model.onnx from `model` and the outputs of evaluate under `project_root`."""
    calibration = read_json(project_root / "models/calibration.json")
    ood_detector = load_ood_detector(project_root / "models/familiarity.safetensors")
    prepared_directory = project_root / "data/prepared"
    split = "val" if len(load_rows(prepared_directory / "val.npy")) else "train"
    images = load_rows(prepared_directory / f"{split}.npy")

    content, difference = export_onnx(model, calibration, images, ood_detector)
    onnx_path = project_root / "models/model.onnx"
    write_bytes(onnx_path, content)
    print(f"{onnx_path} agrees with the trained model to {difference:.0e} on {split} images.")


def export_onnx(
    model: InferenceModel,
    calibration: Calibration,
    images: np.ndarray,
    ood_detector: OodDetector | None = None,
) -> tuple[bytes, float]:
    """Return the ONNX file's bytes, and its largest difference from `model` on sampled `images`.

    Raise if the export fails, or if that difference exceeds EXPORT_TOLERANCE.
    """
    metadata, model_name = model.metadata, model.metadata.architecture.name
    task = get_task_type(metadata.task)(metadata.classes, calibration)
    # Up to 32 images, and as few as 2 if they are large, to limit time and memory.
    sample_size = max(2, min(32, len(images), 2**16 // metadata.input_area))
    sample = np.array(images[np.linspace(0, len(images) - 1, sample_size).astype(int)])
    try:
        onnx_model = model.build_graph(sample)
        _add_prediction_outputs(onnx_model, metadata, task, ood_detector)
        properties = {
            METADATA_KEY: metadata.to_json(),
            "input": json.dumps(metadata.preprocessing.to_input_spec()),
            "calibration": json.dumps(calibration),
        }
        onnx.helper.set_model_props(onnx_model, properties)
        content = embed_checksum(serialize_onnx_model(onnx_model))
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(_run_single_and_batched, content, sample)
            [reference] = task.apply_activation(model.predict_logits(sample))
        single_outputs, batch_outputs = future.result()
    except Exception as error:  # the exporter and the runtime have many exception types
        raise SteadfitError(
            f"{model_name} cannot be exported to ONNX: {summarize_error(error)}\n"
            f"{_DISABLE_EXPORT_HINT}"
        ) from error

    max_difference = 0.0
    _, target_std = metadata.target_scale
    for actual, expected in ((single_outputs, reference[:1]), (batch_outputs, reference)):
        has_expected_shape = actual.shape == expected.shape
        difference = np.abs(actual - expected).max() / target_std if has_expected_shape else 1.0
        if not difference <= EXPORT_TOLERANCE:
            raise SteadfitError(
                f"The ONNX export of {model_name} differs from PyTorch by {difference:.2g} in an "
                "output. Check whether it branches on its input or batch size, or uses random "
                f"numbers.\n{_DISABLE_EXPORT_HINT}"
            )
        max_difference = max(max_difference, float(difference))
    return content, max_difference


def _run_single_and_batched(content: bytes, sample: np.ndarray) -> list[np.ndarray]:
    """Return the ONNX model's first output for `sample[:1]` and for all of `sample`."""
    session = create_onnx_session(content)
    return [session.run(None, {ONNX_INPUT_NAME: batch})[0] for batch in (sample[:1], sample)]


def _add_prediction_outputs(
    onnx_model: onnx.ModelProto,
    metadata: ModelMetadata,
    task: Task,
    ood_detector: OodDetector | None,
) -> None:
    """Replace the graph's outputs with the calibrated outputs and the OOD flag."""
    graph = GraphBuilder("answers/")
    output_name = task.add_onnx_activation(graph.add_node, LOGITS_VALUE_NAME)
    output_shape: list[int | str] = ["batch", len(metadata.classes)]
    outputs = [make_value_info(output_name, get_output_dtype(metadata.target_scale), output_shape)]
    if ood_detector:
        outputs.append(make_value_info(_add_ood_flag(graph, ood_detector), bool, ["batch"]))
    graph.append_to_graph(onnx_model.graph)
    del onnx_model.graph.output[:]
    onnx_model.graph.output.extend(outputs)


def _add_ood_flag(graph: GraphBuilder, detector: OodDetector) -> str:
    """Append the equivalent of `OodDetector.is_ood`, and return its output's name."""
    add = graph.add_node

    def add_squared_norm(rows: str) -> str:
        return add("ReduceSumSquare", rows, [1], keepdims=0)

    features = add("Gather", FEATURES_VALUE_NAME, detector.feature_indices, axis=1)
    token_squares = add("MatMul", add("Mul", features, features), detector.token_membership)
    token_norms = add("Max", add("Sqrt", token_squares), OOD_EPSILON)
    features = add("Div", features, add("MatMul", token_norms, detector.token_membership.T))
    standardized = add("Div", add("Sub", features, detector.mean), detector.scale)
    squared_norm = add("Max", add_squared_norm(standardized), OOD_EPSILON)
    explained = add_squared_norm(add("MatMul", standardized, detector.components))
    residual_fraction = add("Sub", 1.0, add("Div", explained, squared_norm))
    ood_score = add("Mul", residual_fraction, add("Pow", squared_norm, SQUARED_NORM_EXPONENT))
    return add("Greater", ood_score, detector.threshold, name="unfamiliar")
