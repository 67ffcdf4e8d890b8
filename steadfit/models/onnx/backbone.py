"""The ONNX graph of an int8 backbone, which maps uint8 N×H×W×C images to features.

Dynamic quantization uses one scale for a layer's whole input tensor. So each member runs in a Scan,
one image at a time, and an image's features do not depend on the rest of its batch.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from steadfit.models.head import LinearHead, get_output_dtype, needs_float64
from steadfit.models.inference import FEATURES_VALUE_NAME, LOGITS_VALUE_NAME
from steadfit.models.onnx import convnext, dinov2
from steadfit.models.onnx.graph import FLOAT, GraphBuilder, make_value_info, to_model_proto
from steadfit.models.onnx.layers import LAYER_NORM_EPSILON, LayerBuilder, StateDict, TokenGrid
from steadfit.runtime.metadata import ONNX_INPUT_NAME, BackboneMember, FeatureTap, ModelMetadata
from steadfit.tasks.base import TargetScale

_SCAN_INPUT = "pixels"  # one H×W×C image


def build_member_graph(
    metadata: ModelMetadata, member: BackboneMember, tensors: StateDict, int8: bool = True
) -> GraphBuilder:
    """Build the graph from one image to `member`'s features, which its last node outputs."""
    graph = GraphBuilder(f"{member.name}/")
    build_network = dinov2.build_dinov2 if "cls_token" in tensors else convnext.build_convnext
    outputs = build_network(LayerBuilder(graph, tensors, int8), _add_preprocessing(graph, metadata))
    pooled = [_add_pooling(graph, outputs[tap.layer], tap) for tap in member.taps]
    graph.add_node("Concat", *pooled, axis=0)
    return graph


def _add_preprocessing(graph: GraphBuilder, metadata: ModelMetadata) -> TokenGrid:
    """Append the equivalent of `Classifier.preprocess_pixels`."""
    height, width, channels = metadata.preprocessing.shape
    pixels = graph.add_node("Cast", _SCAN_INPUT, to=FLOAT)
    if metadata.architecture.input_size:
        height, width = metadata.architecture.input_size
        pixels = graph.add_node("Resize", pixels, "", "", [height, width, channels], mode="linear")
    # Broadcasting against three means expands a grayscale image to three channels.
    mean = 255 * np.resize(metadata.normalization.mean, 3).astype(np.float32)
    std = 255 * np.resize(metadata.normalization.std, 3).astype(np.float32)
    return TokenGrid(graph.add_node("Div", graph.add_node("Sub", pixels, mean), std), height, width)


def _add_pooling(graph: GraphBuilder, tokens: TokenGrid, tap: FeatureTap) -> str:
    """Append `tap`'s feature map and its pooling, and return the pooled value's name."""
    add, value = graph.add_node, tokens.value_name
    if tap.normalized:
        scale = np.ones(tap.width, np.float32)
        value = add("LayerNormalization", value, scale, epsilon=LAYER_NORM_EPSILON)
    patches = add("Slice", value, [tokens.first_patch_index], [np.iinfo(np.int32).max])
    map_shape = [tokens.row_count, tokens.column_count, -1]
    add("Reshape", patches, map_shape, name=_get_feature_map_name(graph.prefix, tap))
    if tap.pooling == "class":
        return add("Gather", value, 0)
    if tap.pooling == "max":
        return add("ReduceMax", patches, [0], keepdims=0)
    mean = add("ReduceMean", patches, [0], keepdims=0)
    if tap.pooling == "mean":
        return mean
    centered = add("Sub", patches, mean)
    return add("Sqrt", add("ReduceMean", add("Mul", centered, centered), [0], keepdims=0))


def _get_feature_map_name(prefix: str, tap: FeatureTap) -> str:
    return f"{prefix}{tap.layer}/{tap.pooling}"


def build_scan_node(
    metadata: ModelMetadata, member: BackboneMember, graph: GraphBuilder
) -> onnx.NodeProto:
    """Wrap `graph`, from `build_member_graph`, in a Scan over the batch.

    The outputs are the features, followed by the feature map of each tap.
    """
    [features] = graph.nodes[-1].output
    map_names = [_get_feature_map_name(graph.prefix, tap) for tap in member.taps]
    subgraph = graph.to_graph_proto(
        [make_value_info(_SCAN_INPUT, np.uint8, metadata.preprocessing.shape)],
        [
            make_value_info(features, np.float32, [member.width]),
            *(helper.make_tensor_value_info(name, FLOAT, [None] * 3) for name in map_names),
        ],
    )
    outputs = [member.name, *(f"{name}/batch" for name in map_names)]
    return helper.make_node("Scan", [ONNX_INPUT_NAME], outputs, body=subgraph, num_scan_inputs=1)


def build_concat_model(
    metadata: ModelMetadata, scan_nodes: Sequence[onnx.NodeProto]
) -> onnx.ModelProto:
    """Build a model that outputs the concatenated features, then the feature maps for heatmaps."""
    concat_node = helper.make_node(
        "Concat", [node.output[0] for node in scan_nodes], [FEATURES_VALUE_NAME], axis=1
    )
    map_names = [name for node in scan_nodes for name in node.output[1:]]
    graph = helper.make_graph(
        [*scan_nodes, concat_node],
        "body",
        [make_value_info(ONNX_INPUT_NAME, np.uint8, ["batch", *metadata.preprocessing.shape])],
        [
            make_value_info(FEATURES_VALUE_NAME, np.float32, ["batch", "width"]),
            *(helper.make_tensor_value_info(name, FLOAT, [None] * 4) for name in map_names),
        ],
    )
    return to_model_proto(graph)


def remove_feature_map_outputs(backbone: onnx.ModelProto) -> onnx.ModelProto:
    """Remove every output but the features from `backbone`, in place, and return it."""
    del backbone.graph.output[1:]
    for node in backbone.graph.node:
        if node.op_type == "Scan":
            del node.output[1:]
            del helper.get_node_attr_value(node, "body").output[1:]
    return backbone


def append_head(backbone_graph: bytes, head: LinearHead, scale: TargetScale) -> onnx.ModelProto:
    """Return the backbone, then `LinearHead.compute_outputs` and `denormalize_outputs` in ONNX."""
    onnx_model = remove_feature_map_outputs(onnx.load_from_string(backbone_graph))
    graph = GraphBuilder("head/")
    outputs = graph.add_node("Gemm", FEATURES_VALUE_NAME, head.weight, head.bias, transB=1)
    if needs_float64(scale):
        outputs = graph.add_node("Cast", outputs, to=onnx.TensorProto.DOUBLE)
    mean, std = np.array(scale, get_output_dtype(scale))
    graph.add_node("Add", graph.add_node("Mul", outputs, std), mean, name=LOGITS_VALUE_NAME)
    graph.append_to_graph(onnx_model.graph)
    return onnx_model


def compute_reference_features(
    metadata: ModelMetadata, member: BackboneMember, tensors: StateDict
) -> np.ndarray:
    """Return `member`'s float32 features for the image from `make_quantization_test_image`."""
    graph = build_member_graph(metadata, member, tensors, int8=False)
    return graph.evaluate_output(
        {_SCAN_INPUT: make_quantization_test_image(metadata)}, graph.nodes[-1].output[0]
    )


def compute_min_cosine_similarity(
    member: BackboneMember, features: np.ndarray, reference: np.ndarray
) -> float:
    """Return the lowest per-tap cosine similarity between `features` and `reference`."""
    boundaries = np.cumsum([tap.width for tap in member.taps])[:-1]
    pairs = zip(np.split(features, boundaries), np.split(reference, boundaries), strict=True)
    return float(np.min([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]))


def make_quantization_test_image(metadata: ModelMetadata) -> np.ndarray:
    """Return random blocks on a smooth background, which triggers DINOv2's outlier tokens."""
    height, width, channels = metadata.preprocessing.shape
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(96, 160, (3, 3, 3), np.uint8)).resize((96, 96))
    blocks = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
    image.paste(blocks.resize((48, 48), Image.Resampling.NEAREST), (16, 24))
    return np.ascontiguousarray(np.asarray(image.resize((width, height)))[..., :channels])
