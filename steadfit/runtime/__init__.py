"""Inference with an exported model: image decoding, model metadata, ONNX and postprocessing.

This package imports no other steadfit package, and none of torch, DVC, pandas or SciPy. Its
imports are relative, so that a copy works under any package name.
"""

import os

# onnxruntime sends telemetry and stores a device id unless this is set before it is imported.
# Every other steadfit package imports this one first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
