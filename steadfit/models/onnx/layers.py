"""The ONNX layers that ConvNeXt and DINOv2 have in common. Values are tokens × channels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from steadfit.models.onnx.graph import FLOAT, GraphBuilder

StateDict = Mapping[str, np.ndarray]  # pretrained weights, by timm name
LAYER_NORM_EPSILON = 1e-6
# Seven bits. With eight, the sum of two products overflows on a CPU without VNNI.
_MAX_QUANTIZED_WEIGHT = 63


class TokenGrid(NamedTuple):
    """A layer's output value, and the shape of its patch grid."""

    value_name: str
    row_count: int
    column_count: int
    first_patch_index: int = 0  # 1 after a class token


class LayerBuilder:
    """Appends layers to `graph`. Each method's `name` is the layer's prefix in `tensors`."""

    def __init__(self, graph: GraphBuilder, tensors: StateDict, int8: bool) -> None:
        self.graph, self.tensors, self.int8 = graph, tensors, int8

    def get_weight_and_bias(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def fold_layer_scale(self, name: str, gamma_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a linear layer's weight and bias, multiplied by the LayerScale that follows it."""
        weight, bias = self.get_weight_and_bias(name)
        gamma = self.tensors[gamma_name]
        return weight * gamma[:, None], bias * gamma

    def add_layer_norm(self, inputs: str, name: str) -> str:
        weight, bias = self.get_weight_and_bias(name)
        return self.graph.add_node(
            "LayerNormalization", inputs, weight, bias, epsilon=LAYER_NORM_EPSILON
        )

    def add_linear(self, inputs: str, weight: np.ndarray, bias: np.ndarray) -> str:
        return self.graph.add_node("Add", self._add_matmul(inputs, weight), bias)

    def add_patch_projection(
        self, tokens: TokenGrid, name: str, keep_float32: bool = False
    ) -> TokenGrid:
        """Append a convolution whose stride equals its kernel size, as a linear layer per patch."""
        add = self.graph.add_node
        weight, bias = self.get_weight_and_bias(name)
        patch_size = weight.shape[-1]
        rows, columns = tokens.row_count // patch_size, tokens.column_count // patch_size
        grid = add("Reshape", tokens.value_name, [tokens.row_count, tokens.column_count, -1])
        grid = add("Slice", grid, [0, 0], [rows * patch_size, columns * patch_size])
        grid = add("Reshape", grid, [rows, patch_size, columns, -1])
        patches = add("Reshape", add("Transpose", grid, perm=[0, 2, 1, 3]), [rows * columns, -1])
        flat_weight = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        if keep_float32:
            return TokenGrid(add("Gemm", patches, flat_weight, bias, transB=1), rows, columns)
        return TokenGrid(self.add_linear(patches, flat_weight, bias), rows, columns)

    def add_mlp(self, inputs: str, name: str, gamma_name: str) -> tuple[str, str]:
        """Append an MLP with LayerScale. Return the names of its hidden activations and output."""
        add = self.graph.add_node
        hidden = add("Gelu", self.add_linear(inputs, *self.get_weight_and_bias(f"{name}.fc1")))
        weight, bias = self.fold_layer_scale(f"{name}.fc2", gamma_name)
        # DINOv2 has outlier tokens, with activations hundreds of times the others. Per-tensor
        # quantization would round the others to 0, so divide each token by max(its largest
        # activation, 1), and rescale after the matmul.
        token_scales = add("Max", add("ReduceMax", hidden, [-1]), 1.0)
        product = self._add_matmul(add("Div", hidden, token_scales), weight)
        return hidden, add("Add", add("Mul", product, token_scales), bias)

    def _add_matmul(self, inputs: str, weight: np.ndarray) -> str:
        """Append `inputs @ weight.T`. onnxruntime fuses the int8 nodes into one kernel."""
        add = self.graph.add_node
        if not self.int8:
            return add("Gemm", inputs, weight, transB=1)
        weight_scales = np.abs(weight).max(1).clip(1e-20) / np.float32(_MAX_QUANTIZED_WEIGHT)
        quantized_weight = np.rint(weight / weight_scales[:, None]).astype(np.int8).T
        weight_zero_points = np.zeros(len(weight_scales), np.int8)
        quantized_inputs, input_scale, zero_point = self.graph.add_multi_output_node(
            3, "DynamicQuantizeLinear", inputs
        )
        product = add(
            "MatMulInteger", quantized_inputs, quantized_weight, zero_point, weight_zero_points
        )
        return add("Mul", add("Cast", product, to=FLOAT), add("Mul", input_scale, weight_scales))
