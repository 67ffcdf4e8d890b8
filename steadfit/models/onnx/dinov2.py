"""The ONNX graph of DINOv2 (Oquab et al. 2023) for one image. A test compares it with timm's."""

import itertools
import math

import numpy as np
from PIL import Image

from steadfit.models.onnx.layers import LayerBuilder, TokenGrid

_HEAD_DIM = 64


def build_dinov2(layers: LayerBuilder, image: TokenGrid) -> dict[str, TokenGrid]:
    """Append DINOv2 for a normalized H×W×3 `image`. Return its outputs by timm layer name."""
    add = layers.graph.add_node
    tokens = _add_patch_embedding(layers, image)
    state = tokens.value_name
    outputs = {}
    for block_index in itertools.count():
        block = f"blocks.{block_index}"
        if f"{block}.norm1.weight" not in layers.tensors:
            break
        state = add("Add", state, _add_attention(layers, state, block))
        normalized = layers.add_layer_norm(state, f"{block}.norm2")
        hidden, residual = layers.add_mlp(normalized, f"{block}.mlp", f"{block}.ls2.gamma")
        state = add("Add", state, residual)
        outputs[f"{block}.mlp.act"] = tokens._replace(value_name=hidden)
        outputs[block] = tokens._replace(value_name=state)
    return outputs


def _add_patch_embedding(layers: LayerBuilder, image: TokenGrid) -> TokenGrid:
    add = layers.graph.add_node
    patches = layers.add_patch_projection(image, "patch_embed.proj", keep_float32=True)
    tokens = add("Concat", layers.tensors["cls_token"][0], patches.value_name, axis=0)
    position_embedding = _resize_position_embedding(
        layers.tensors["pos_embed"][0], patches.row_count, patches.column_count
    )
    return patches._replace(value_name=add("Add", tokens, position_embedding), first_patch_index=1)


def _resize_position_embedding(
    embedding: np.ndarray, row_count: int, column_count: int
) -> np.ndarray:
    """Resample `embedding` to another patch grid. Pillow's bicubic filter equals timm's."""
    grid_size = math.isqrt(len(embedding) - 1)
    channels = embedding[1:].T.reshape(-1, grid_size, grid_size)
    new_size = column_count, row_count
    resized = [
        np.asarray(Image.fromarray(channel).resize(new_size, Image.Resampling.BICUBIC))
        for channel in channels
    ]
    return np.concatenate([embedding[:1], np.reshape(resized, (len(channels), -1)).T])


def _add_attention(layers: LayerBuilder, inputs: str, block: str) -> str:
    graph, add = layers.graph, layers.graph.add_node
    weight, bias = layers.get_weight_and_bias(f"{block}.attn.qkv")
    head_count = len(weight) // 3 // _HEAD_DIM
    qkv = layers.add_linear(layers.add_layer_norm(inputs, f"{block}.norm1"), weight, bias)
    qkv = add("Reshape", qkv, [-1, 3 * head_count, _HEAD_DIM])
    qkv = add("Transpose", qkv, perm=[1, 0, 2])
    queries, keys, values = graph.add_multi_output_node(3, "Split", qkv, num_outputs=3)
    scores = add("MatMul", queries, add("Transpose", keys, perm=[0, 2, 1]))
    heads = add("MatMul", add("Softmax", add("Mul", scores, _HEAD_DIM**-0.5)), values)
    merged = add("Reshape", add("Transpose", heads, perm=[1, 0, 2]), [-1, head_count * _HEAD_DIM])
    return layers.add_linear(
        merged, *layers.fold_layer_scale(f"{block}.attn.proj", f"{block}.ls1.gamma")
    )
