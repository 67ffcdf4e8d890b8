"""Trace a torch module to ONNX."""

import io
import warnings

import torch
from torch import Tensor, nn

from steadfit.runtime.metadata import ONNX_INPUT_NAME

TRACING_OPSET_VERSION = 18
# The exporter's JIT passes and symbolic functions raise these, as well as OnnxExporterError.
_EXPORTER_ERRORS = (RuntimeError, ValueError, AssertionError)


def trace_to_onnx(module: nn.Module, example: Tensor, *output_names: str) -> bytes:
    """Trace `module` on `example`, and return an ONNX model with a dynamic batch size.

    Raise OnnxExporterError if `module` cannot be converted.

    The torch.export exporter takes ten times as long, and writes source paths into the file.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            torch.onnx.export(
                module,
                (example,),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=TRACING_OPSET_VERSION,
                input_names=[ONNX_INPUT_NAME],
                output_names=list(output_names),
                dynamic_axes={name: {0: "batch"} for name in (ONNX_INPUT_NAME, *output_names)},
            )
        except _EXPORTER_ERRORS as error:
            raise torch.onnx.OnnxExporterError(error) from error
    return buffer.getvalue()
