"""Load a model for inference, as a frozen model (features and a NumPy head) or a torch model."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import safe_open

from steadfit.core.device import select_hardware
from steadfit.core.params import Params
from steadfit.formats.dataset import Split
from steadfit.formats.features import load_features
from steadfit.formats.model import read_model_metadata, read_verified_model_bytes
from steadfit.models.custom_code import import_custom_function
from steadfit.models.head import LinearHead, denormalize_outputs
from steadfit.models.inference import InferenceModel, SplitOutputs
from steadfit.models.int8 import OnnxNetwork, load_backbone_graph
from steadfit.runtime.errors import wrap_read_errors

if TYPE_CHECKING:
    import onnx

    from steadfit.models.torch_inference import TorchModel


def load_trained_model(path: Path, params: Params) -> InferenceModel:
    """Load the model at `path`. `params` select the device, and name a custom model's factory."""
    if read_model_metadata(path).frozen_backbone:
        return FrozenModel(path, params)
    return _load_torch_model(path, params)


class FrozenModel:
    """A model whose backbone kept its pretrained weights, so that embed's features are valid.

    `predict_split` applies the head to those features. The methods that take images load the
    backbone on first use, always on the CPU.
    """

    def __init__(self, path: Path, params: Params | None = None) -> None:
        self.path = path
        self.metadata = read_model_metadata(path)
        self._params = (params or Params()).model_copy(update={"device": "cpu"})
        read_verified_model_bytes(path)
        with wrap_read_errors(path), safe_open(path, "numpy") as file:
            self.head = LinearHead(file.get_tensor("head.weight"), file.get_tensor("head.bias"))

    def apply_head(self, features: np.ndarray) -> np.ndarray:
        """Return the logits of N×D `features`."""
        return denormalize_outputs(self.head.compute_outputs(features), self.metadata.target_scale)

    def predict_split(self, split: Split, features_directory: Path) -> SplitOutputs:
        feature_set = load_features(features_directory, split, self.metadata.backbone_key)
        return SplitOutputs(self.apply_head(feature_set.features), feature_set)

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return self.apply_head(self._network.extract_features(images))

    def compute_heatmap(self, image: np.ndarray, output_index: int) -> np.ndarray | None:
        return self._network.compute_heatmap(image, output_index)

    def build_graph(self, images: np.ndarray) -> "onnx.ModelProto":
        return self._network.build_graph(images)

    @cached_property
    def _network(self) -> "OnnxNetwork | TorchModel":
        if backbone_graph := load_backbone_graph(self.metadata, self.path):
            return OnnxNetwork(self.metadata, backbone_graph, self.head)
        return _load_torch_model(self.path, self._params)


def _load_torch_model(path: Path, params: Params) -> "TorchModel":
    # Lazy imports, because they import torch.
    from steadfit.core.torch_setup import configure_torch
    from steadfit.models.serialization import load_model
    from steadfit.models.torch_inference import TorchModel

    device = configure_torch(select_hardware(params.model_copy(update={"nproc": 1})))
    return TorchModel(load_model(path, device, import_custom_function(params.model)))
