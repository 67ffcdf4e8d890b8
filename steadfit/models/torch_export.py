"""Check before training that a torch model can be exported to ONNX."""

import copy

import numpy as np

from steadfit.models.classifier import Classifier
from steadfit.models.custom_code import wrap_user_errors
from steadfit.models.export import export_onnx
from steadfit.models.torch_inference import TorchModel, predict_logits


def check_exportable(model: Classifier, images: np.ndarray) -> None:
    """Export a copy of `model`, so that an export failure is raised before training."""
    with wrap_user_errors(model.card.architecture.name):
        model_copy, sample = copy.deepcopy(model).cpu(), images[:3]
        max_logit = predict_logits(model_copy, sample).abs().max().item()
    # An untrained network's logits can be so large that rounding alone changes a probability.
    export_onnx(TorchModel(model_copy), {"temperature": max(1.0, max_logit)}, sample)
