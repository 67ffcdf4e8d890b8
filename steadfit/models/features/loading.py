"""Load a pretrained backbone for feature extraction. An int8 backbone does not import torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from steadfit.core.device import Hardware, select_cpu_hardware, select_hardware
from steadfit.core.params import TrainParams
from steadfit.models.environment import describe_onnx_environment
from steadfit.models.features.extractor import (
    FeatureExtractor,
    LoadedBackbone,
    extract_per_image,
    to_member_metadata,
)
from steadfit.models.int8 import build_int8_artifact, quantize_member
from steadfit.models.weights import WeightsSource
from steadfit.runtime.metadata import Architecture, ModelMetadata


def select_backbone_hardware(params: TrainParams, architecture: Architecture) -> Hardware:
    """Resolve the hardware on which embed runs `architecture`. For int8, that is the CPU."""
    return select_cpu_hardware(params) if architecture.int8 else select_hardware(params)


def load_backbone(
    metadata: ModelMetadata, hardware: Hardware, weights: WeightsSource
) -> LoadedBackbone:
    """Load the backbone that `metadata` describes, in int8 or float32."""
    if not metadata.architecture.int8:
        # A lazy import, because it imports torch.
        from steadfit.models.features.torch_extractor import load_float_backbone

        return load_float_backbone(metadata, hardware, weights)

    members = metadata.architecture.members
    with ThreadPoolExecutor(hardware.thread_count) as pool:
        quantized_members = list(
            pool.map(lambda member: quantize_member(metadata, member, weights), members)
        )
    extractors = []
    for member, quantized in zip(members, quantized_members, strict=True):
        extract_batches = partial(
            extract_per_image, quantized.extract_features, hardware.thread_count, ThreadPoolExecutor
        )
        member_metadata = to_member_metadata(metadata, member)
        extractors.append(
            FeatureExtractor.from_metadata(
                member.name, member_metadata, extract_batches, describe_onnx_environment()
            )
        )
    artifact = build_int8_artifact(metadata, quantized_members)
    artifact = replace(artifact, environment=describe_onnx_environment())
    return LoadedBackbone(
        replace(metadata, pretrained_sha256=artifact.sha256), extractors, artifact
    )
