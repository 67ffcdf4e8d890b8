"""Build an ONNX graph one node at a time. Values are referenced by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from steadfit.runtime.onnx_session import create_onnx_session

OPSET_VERSION = 20  # the first with Gelu
FLOAT, UINT8 = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8
_IR_VERSION = 9  # released with that opset
_MAX_INITIALIZER_SIZE = 4096  # in elements, for `evaluate_output`


class GraphBuilder:
    """Collects nodes and constants. `prefix` keeps value names unique when graphs are merged."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_node(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output.

        A string in `inputs` names a value. Anything else is a constant, with floats as float32.
        """
        output = name or f"{self.prefix}{len(self.nodes)}"
        input_names = self._resolve_inputs(inputs)
        self.nodes.append(helper.make_node(operator, input_names, [output], **attributes))
        return output

    def add_multi_output_node(
        self, output_count: int, operator: str, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Append a node as `add_node` does, and return the names of its outputs."""
        outputs = [f"{self.prefix}{len(self.nodes)}.{index}" for index in range(output_count)]
        input_names = self._resolve_inputs(inputs)
        self.nodes.append(helper.make_node(operator, input_names, outputs, **attributes))
        return outputs

    def _resolve_inputs(self, inputs: Sequence[Any]) -> list[str]:
        return [value if isinstance(value, str) else self._add_constant(value) for value in inputs]

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants[name] = array
        return name

    def append_to_graph(self, graph: onnx.GraphProto) -> None:
        """Append the nodes to `graph`, with the constants as initializers."""
        graph.node.extend(self.nodes)
        for name, array in self.constants.items():
            graph.initializer.append(numpy_helper.from_array(array, name))

    def to_graph_proto(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        graph = helper.make_graph([], self.prefix, inputs, outputs)
        self.append_to_graph(graph)
        return graph

    def evaluate_output(self, inputs: Mapping[str, np.ndarray], output_name: str) -> np.ndarray:
        """Run the graph once on `inputs`, and return the value `output_name`."""
        # Large constants are fed as inputs, since an initializer is copied several times.
        large_constants = {
            name: array
            for name, array in self.constants.items()
            if array.size > _MAX_INITIALIZER_SIZE
        }
        feed = {**inputs, **large_constants}
        graph = helper.make_graph(
            self.nodes,
            self.prefix,
            [make_value_info(name, array.dtype, array.shape) for name, array in feed.items()],
            [helper.make_empty_tensor_value_info(output_name)],
            [
                numpy_helper.from_array(array, name)
                for name, array in self.constants.items()
                if name not in large_constants
            ],
        )
        [result] = create_onnx_session(serialize_onnx_model(to_model_proto(graph))).run(None, feed)
        return np.asarray(result)


def make_value_info(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """Describe a graph input or output that has the NumPy type `dtype`."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


def to_model_proto(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def serialize_onnx_model(model: onnx.ModelProto) -> bytes:
    return bytes(model.SerializeToString(deterministic=True))
