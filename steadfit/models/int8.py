"""Quantize the preset backbones to int8, and run int8 models, without torch.

An int8 model's file contains only its head. The backbone is identical for every run on a dataset,
and is stored in the same directory as body.onnx.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from steadfit.models.cam import compute_cam
from steadfit.models.frozen import BACKBONE_GRAPH_FILE_NAME, BackboneArtifact
from steadfit.models.head import LinearHead
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import ONNX_INPUT_NAME, BackboneMember, ModelMetadata
from steadfit.runtime.onnx_session import create_onnx_session

if TYPE_CHECKING:
    import onnx
    import onnxruntime

# Between int8 and float32 features. It is over 0.95 normally, and at most 0.5 if int8 fails.
MIN_COSINE_SIMILARITY = 0.8


@dataclass(frozen=True)
class QuantizedMember:
    """One network of a preset backbone, in int8."""

    scan_node: "onnx.NodeProto"
    extract_features: Callable[[np.ndarray], np.ndarray]  # takes one H×W×C image; thread-safe


def quantize_member(
    metadata: ModelMetadata, member: BackboneMember, weights: WeightsSource
) -> QuantizedMember:
    """Quantize `member`, and raise if its features on this CPU deviate from those in float32."""
    # Lazy imports, since importing onnx takes as long as fitting a head.
    from steadfit.models.onnx.backbone import (
        build_concat_model,
        build_member_graph,
        build_scan_node,
        compute_min_cosine_similarity,
        compute_reference_features,
        make_quantization_test_image,
        remove_feature_map_outputs,
    )
    from steadfit.models.onnx.graph import serialize_onnx_model

    tensors = safetensors.numpy.load_file(str(weights.fetch_file(member.name)))
    reference_features = compute_reference_features(metadata, member, tensors)
    graph = build_member_graph(metadata, member, tensors)
    del tensors  # so that later allocations reuse the memory, which the process would not release
    scan_node = build_scan_node(metadata, member, graph)
    del graph
    session = create_onnx_session(
        serialize_onnx_model(remove_feature_map_outputs(build_concat_model(metadata, [scan_node])))
    )

    def extract_features(image: np.ndarray) -> np.ndarray:
        return np.asarray(session.run(None, {ONNX_INPUT_NAME: np.array(image[None])})[0][0])

    similarity = compute_min_cosine_similarity(
        member, extract_features(make_quantization_test_image(metadata)), reference_features
    )
    if not similarity >= MIN_COSINE_SIMILARITY:
        raise SteadfitError(
            f"On this CPU, the int8 and float32 features of {member.name} have a cosine similarity "
            f"of {similarity:.2f}, below {MIN_COSINE_SIMILARITY}. Set precision=float32."
        )
    return QuantizedMember(scan_node, extract_features)


def build_int8_artifact(
    metadata: ModelMetadata, members: Sequence[QuantizedMember]
) -> BackboneArtifact:
    """Join the quantized `members` into one ONNX graph, the content of body.onnx."""
    from steadfit.models.onnx.backbone import build_concat_model
    from steadfit.models.onnx.graph import serialize_onnx_model

    scan_nodes = [member.scan_node for member in members]
    content = serialize_onnx_model(build_concat_model(metadata, scan_nodes))
    return BackboneArtifact(
        sha256=hashlib.sha256(content).hexdigest(),
        parameter_count=sum(member.parameter_count for member in metadata.architecture.members),
        onnx_graph=content,
    )


def load_backbone_graph(metadata: ModelMetadata, model_path: Path) -> bytes | None:
    """Return an int8 model's backbone, or None if the model file contains its backbone.

    Read body.onnx next to `model_path`. If it is missing or has another hash, rebuild it.
    """
    if not metadata.architecture.int8:
        return None
    backbone_path = model_path.with_name(BACKBONE_GRAPH_FILE_NAME)
    content = backbone_path.read_bytes() if backbone_path.is_file() else b""
    if hashlib.sha256(content).hexdigest() == metadata.pretrained_sha256:
        return content

    members = metadata.architecture.members
    artifact = build_int8_artifact(
        metadata, [quantize_member(metadata, member, WeightsSource()) for member in members]
    )
    if artifact.sha256 != metadata.pretrained_sha256:
        raise SteadfitError(
            f"{model_path} needs the models/{BACKBONE_GRAPH_FILE_NAME} that it was trained with. "
            "Copy that file into the same directory."
        )
    return artifact.onnx_graph


class OnnxNetwork:
    """Runs a backbone from `load_backbone_graph` and its head, for a `FrozenModel`."""

    def __init__(self, metadata: ModelMetadata, backbone_graph: bytes, head: LinearHead) -> None:
        self.metadata = metadata
        self.backbone_graph = backbone_graph
        self.head = head

    @cached_property
    def _session(self) -> "onnxruntime.InferenceSession":
        return create_onnx_session(self.backbone_graph)

    def extract_features(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self._session.run(None, {ONNX_INPUT_NAME: images})[0])

    def compute_heatmap(self, image: np.ndarray, output_index: int) -> np.ndarray:
        _, *map_batches = self._session.run(None, {ONNX_INPUT_NAME: np.array(image[None])})
        feature_maps = [batch[0] for batch in map_batches]
        return compute_cam(self.metadata, feature_maps, self.head.weight, output_index)

    def build_graph(self, _images: np.ndarray) -> "onnx.ModelProto":
        from steadfit.models.onnx.backbone import append_head

        return append_head(self.backbone_graph, self.head, self.metadata.target_scale)
