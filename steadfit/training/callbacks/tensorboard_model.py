"""TensorBoard summaries of a torch model: sample images, its graph, and parameter histograms."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from steadfit.models.classifier import Classifier, to_pixels
from steadfit.runtime.errors import summarize_error

_HISTOGRAM_SAMPLE_SIZE = 8192  # a histogram of this many values matches that of the whole tensor
_HISTOGRAM_BIN_COUNT = 48
_SAMPLE_IMAGE_COUNT = 64
_MAX_SAMPLE_EDGE_LENGTH = 128


def summarize_images(images: np.ndarray) -> Summary:
    """Return a grid of a downsampled subset of the uint8 N×H×W×C `images`."""
    image_stride = max(1, len(images) // _SAMPLE_IMAGE_COUNT)
    sample = images[::image_stride][:_SAMPLE_IMAGE_COUNT]
    pixel_stride = max(images.shape[1:3]) // _MAX_SAMPLE_EDGE_LENGTH + 1
    pixels = to_pixels(torch.tensor(sample[:, ::pixel_stride, ::pixel_stride]))
    return summary.image("train/images", pixels, dataformats="NCHW")


def trace_graph(model: Classifier, images: np.ndarray) -> bytes | None:
    """Return the serialized GraphDef of `model` on `images`, or None if tracing fails."""
    model = copy.deepcopy(model).cpu().eval()
    model.card = replace(model.card, architecture=replace(model.card.architecture, tta="none"))
    try:
        # These are private, so a torch without them costs only the graph. The public
        # SummaryWriter.add_graph needs a second event file, and checks the trace, which imports
        # sympy and takes longer than all other logging.
        from torch.jit._trace import trace
        from torch.utils.tensorboard._pytorch_graph import graph

        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            example = torch.tensor(images)
            graph_def, _ = graph(trace(model, example, check_trace=False), example)
    except Exception as error:  # tracing raises many types, and none should stop a run
        print(f"TensorBoard will show no graph: {summarize_error(error)}")
        return None
    serialized_graph: bytes = graph_def.SerializeToString()
    return serialized_graph


def summarize_parameters(model: Classifier) -> Summary:
    """Return histograms of the values and gradients of `model`'s trainable parameters."""
    histograms = Summary()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or not parameter.numel():
            continue
        histograms.MergeFrom(_summarize_tensor(f"weights/{name}", parameter))
        if parameter.grad is not None:
            histograms.MergeFrom(_summarize_tensor(f"gradients/{name}", parameter.grad))
    return histograms


def _summarize_tensor(tag: str, tensor: torch.Tensor) -> Summary:
    stride = tensor.numel() // _HISTOGRAM_SAMPLE_SIZE + 1
    # Move to the CPU first, since mps has no float64.
    values = tensor.detach().flatten()[::stride].cpu().double().nan_to_num()
    return summary.histogram(tag, values, bins=_HISTOGRAM_BIN_COUNT)
