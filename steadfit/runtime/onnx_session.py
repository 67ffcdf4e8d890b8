"""Creation of onnxruntime inference sessions."""

from pathlib import Path

import onnxruntime


def create_onnx_session(graph: Path | bytes) -> onnxruntime.InferenceSession:
    """Create a single-threaded CPU session. Callers parallelize over images to use all cores."""
    # This covers Windows event tracing, and host programs that imported onnxruntime first.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # fatal only: errors are also raised as exceptions
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
