"""The ONNX graph of ConvNeXt (Liu et al. 2022) for one image. A test compares it with timm's."""

import itertools

from steadfit.models.onnx.layers import LayerBuilder, TokenGrid

_STAGE_COUNT = 4


def build_convnext(layers: LayerBuilder, image: TokenGrid) -> dict[str, TokenGrid]:
    """Append ConvNeXt for a normalized H×W×3 `image`. Return its outputs by timm layer name."""
    add = layers.graph.add_node
    stem = layers.add_patch_projection(image, "stem.0", keep_float32=True)
    tokens = stem._replace(value_name=layers.add_layer_norm(stem.value_name, "stem.1"))
    outputs = {}
    for stage in range(_STAGE_COUNT):
        if stage > 0:
            tokens = _add_downsampling(layers, tokens, f"stages.{stage}.downsample")
        for block_index in itertools.count():
            block = f"stages.{stage}.blocks.{block_index}"
            if f"{block}.gamma" not in layers.tensors:
                break
            convolved = _add_depthwise_conv(layers, tokens, f"{block}.conv_dw")
            normalized = layers.add_layer_norm(convolved, f"{block}.norm")
            hidden, residual = layers.add_mlp(normalized, f"{block}.mlp", f"{block}.gamma")
            tokens = tokens._replace(value_name=add("Add", tokens.value_name, residual))
            outputs[f"{block}.mlp.act"] = tokens._replace(value_name=hidden)
        outputs[f"stages.{stage}"] = tokens
    return outputs


def _add_downsampling(layers: LayerBuilder, tokens: TokenGrid, name: str) -> TokenGrid:
    normalized = tokens._replace(value_name=layers.add_layer_norm(tokens.value_name, f"{name}.0"))
    return layers.add_patch_projection(normalized, f"{name}.1")


def _add_depthwise_conv(layers: LayerBuilder, tokens: TokenGrid, name: str) -> str:
    add = layers.graph.add_node
    weight, bias = layers.get_weight_and_bias(name)
    channels = len(weight)
    nhwc = add("Reshape", tokens.value_name, [1, tokens.row_count, tokens.column_count, channels])
    nchw = add("Transpose", nhwc, perm=[0, 3, 1, 2])
    convolved = add("Conv", nchw, weight, bias, group=channels, pads=[weight.shape[-1] // 2] * 4)
    return add("Reshape", add("Transpose", convolved, perm=[0, 2, 3, 1]), [-1, channels])
