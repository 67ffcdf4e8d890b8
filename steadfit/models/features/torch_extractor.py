"""Float32 feature extraction: per image on a CPU (onnxruntime or torch), in batches on a GPU."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadfit.core.device import Hardware
from steadfit.core.torch_setup import configure_torch, open_thread_pool
from steadfit.models.classifier import Classifier, count_parameters
from steadfit.models.custom_code import wrap_user_errors
from steadfit.models.environment import describe_torch_environment
from steadfit.models.features.extractor import (
    ExtractBatchesFunction,
    ExtractImageFunction,
    FeatureExtractor,
    LoadedBackbone,
    extract_per_image,
    make_probe_image,
    to_member_metadata,
)
from steadfit.models.frozen import BackboneArtifact
from steadfit.models.onnx.tracing import trace_to_onnx
from steadfit.models.serialization import (
    attach_pinned_weights_hash,
    build_pretrained_model,
    to_serializable_tensors,
)
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import summarize_error
from steadfit.runtime.metadata import ONNX_INPUT_NAME, ModelMetadata
from steadfit.runtime.onnx_session import create_onnx_session

MAX_BATCH_PIXELS = 2**21  # 41 images of 224×224
MAX_BATCH_SIZE = 256
_ONNX_TOLERANCE = 1e-3  # relative to the largest feature
# For a network that the exporter cannot convert, or whose graph onnxruntime cannot load or run.
_ONNX_ERRORS = (
    torch.onnx.OnnxExporterError,
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.NotImplemented,
    onnxruntime_errors.RuntimeException,
)


def load_float_backbone(
    metadata: ModelMetadata, hardware: Hardware, weights: WeightsSource
) -> LoadedBackbone:
    """Load a pretrained backbone in float32, with one extractor for each of its networks."""
    device = configure_torch(hardware)
    torch.set_num_threads(1)
    members = metadata.architecture.members
    if members:
        metadata_by_name = {member.name: to_member_metadata(metadata, member) for member in members}
    else:
        metadata_by_name = {metadata.architecture.name: metadata}
    extractors, backbones = [], []
    for name, network_metadata in metadata_by_name.items():
        model = build_pretrained_model(network_metadata, weights).to(device).eval()
        backbones.append(model.body)
        with wrap_user_errors(name):
            environment = describe_torch_environment(hardware.device, name, hardware.portable)
            extract_batches = _create_extract_batches_function(model, hardware)
            extractors.append(
                FeatureExtractor.from_metadata(name, model.card, extract_batches, environment)
            )
    if members:  # each backbone is a ConcatBackbone of one member
        metadata = attach_pinned_weights_hash(metadata)
        backbone: nn.Module = nn.ModuleList(next(single.children()) for single in backbones)
    else:
        metadata, backbone = model.card, model.body
    tensors = to_serializable_tensors(backbone.state_dict(prefix="body."))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    artifact = BackboneArtifact(
        metadata.pretrained_sha256, count_parameters(backbone), arrays, environment=environment
    )
    return LoadedBackbone(metadata, extractors, artifact)


def _create_extract_batches_function(
    model: Classifier, hardware: Hardware
) -> ExtractBatchesFunction:
    if hardware.device == "cpu":
        extract_image = wrap_user_errors(model.card.architecture.name)(
            create_cpu_extract_function(model, hardware.portable)
        )
        return partial(extract_per_image, extract_image, hardware.thread_count, open_thread_pool)
    batch_size = choose_gpu_batch_size(model, make_probe_image(model.card))
    return partial(extract_padded_batches, model, batch_size)


def choose_gpu_batch_size(model: Classifier, probe_image: np.ndarray) -> int:
    """Return a batch size for the input area, or 1 if features depend on the index in a batch."""
    batch_size = max(1, min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // model.card.input_area))
    [features] = extract_padded_batches(model, batch_size, [probe_image] * batch_size)
    if len({row.tobytes() for row in features}) == 1:
        return batch_size
    print("On this device, features depend on an image's index in its batch. Using batch size 1.")
    return 1


def extract_padded_batches(
    model: Classifier, batch_size: int, images: Iterable[np.ndarray]
) -> Generator[np.ndarray, None, None]:
    """Yield each batch's features, while the device computes the next batch.

    A GPU selects kernels by shape, so the last batch is padded to round like the others.
    """
    with wrap_user_errors(model.card.architecture.name):
        wait_for_previous = None
        for batch in batched(images, batch_size):
            wait_for_current = _enqueue_batch(model, batch_size, batch)
            if wait_for_previous:
                yield wait_for_previous()
            wait_for_previous = wait_for_current
        if wait_for_previous:
            yield wait_for_previous()


def _enqueue_batch(
    model: Classifier, batch_size: int, images: Sequence[np.ndarray]
) -> Callable[[], np.ndarray]:
    """Enqueue the forward pass, and return a function that waits for its features."""
    is_cuda = model.device.type == "cuda"
    # A host-to-device copy is asynchronous only from pinned memory.
    padded = torch.zeros(batch_size, *images[0].shape, dtype=torch.uint8, pin_memory=is_cuda)
    np.stack(images, out=padded.numpy()[: len(images)])
    with torch.no_grad():
        device_features = model(padded.to(model.device, non_blocking=is_cuda))
    features = device_features.to("cpu", non_blocking=is_cuda)
    copy_event = torch.cuda.current_stream().record_event() if is_cuda else None

    def wait_for_features() -> np.ndarray:
        if copy_event is not None:
            copy_event.synchronize()
        return np.asarray(features[: len(images)].numpy())

    return wait_for_features


def create_cpu_extract_function(model: Classifier, portable: bool = False) -> ExtractImageFunction:
    """Return a function that runs `model` with onnxruntime, which is faster and `predict` uses.

    Use torch if the export fails or differs, or if `portable`, since onnxruntime's instruction set
    cannot be restricted.
    """

    def extract_with_torch(image: np.ndarray) -> np.ndarray:
        with torch.no_grad(), _NumpyMatmulMode() if portable else nullcontext():
            return np.asarray(model(torch.tensor(image[None]))[0])

    if portable:
        return extract_with_torch
    probe_image = make_probe_image(model.card)
    expected = extract_with_torch(probe_image)
    try:
        extract_with_onnx = _create_onnx_extract_function(model)
        difference = np.abs(extract_with_onnx(probe_image) - expected).max()
    except _ONNX_ERRORS as error:
        reason = f"the ONNX export failed: {summarize_error(error)}"
    else:
        if difference <= _ONNX_TOLERANCE * np.abs(expected).max():
            return extract_with_onnx
        reason = f"its features in onnxruntime differ by {difference:.2g}."
    print(f"torch runs {model.card.architecture.name}, which is slower, because {reason}")
    return extract_with_torch


def _create_onnx_extract_function(model: Classifier) -> ExtractImageFunction:
    example = torch.zeros(1, *model.card.preprocessing.shape, dtype=torch.uint8)
    session = create_onnx_session(trace_to_onnx(model, example, "features"))
    return lambda image: session.run(None, {ONNX_INPUT_NAME: np.array(image[None])})[0][0]


class _NumpyMatmulMode(TorchFunctionMode):
    """Runs the matmuls of linear and attention layers, most of a transformer's time, in NumPy.

    OpenBLAS's portable code path uses AVX2, and MKL's does not.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3:
            inputs, weight, bias = args
            product = _matmul_in_numpy(inputs, weight.T)
            return product if bias is None else product.add_(bias)
        if func is F.scaled_dot_product_attention and len(args) == 3 and not _has_options(kwargs):
            query, key, value = args
            scores = _matmul_in_numpy(query * query.shape[-1] ** -0.5, key.mT)
            return _matmul_in_numpy(scores.softmax(-1), value)
        return func(*args, **kwargs or {})


def _has_options(kwargs: dict[str, Any] | None) -> bool:
    """Return whether any keyword argument is a tensor or is truthy."""
    return any(isinstance(value, Tensor) or value for value in (kwargs or {}).values())


def _matmul_in_numpy(left: Tensor, right: Tensor) -> Tensor:
    return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
