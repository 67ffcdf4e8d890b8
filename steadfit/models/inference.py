"""The interface of frozen and trained models, for evaluate, export and `predict --explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from steadfit.formats.dataset import Split
from steadfit.formats.features import FeatureSet
from steadfit.runtime.metadata import ModelMetadata

if TYPE_CHECKING:
    import onnx

# The values that `InferenceModel.build_graph` must define.
FEATURES_VALUE_NAME, LOGITS_VALUE_NAME = "features", "logits"


class SplitOutputs(NamedTuple):
    """A model's logits and features for one split."""

    logits: np.ndarray
    feature_set: FeatureSet | None  # None unless the backbone is pretrained


class InferenceModel(Protocol):
    """A model after training. Images are uint8 H×W×C, and batches of them N×H×W×C."""

    metadata: ModelMetadata

    def predict_split(self, split: Split, features_directory: Path) -> SplitOutputs:
        """Return the outputs for `split`. `features_directory` holds the output of embed."""

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        """Return the logits of one batch of `images`."""

    def compute_heatmap(self, image: np.ndarray, output_index: int) -> np.ndarray | None:
        """Return a heatmap in [0, 1] for one output, or None if no layer has a spatial grid."""

    def build_graph(self, images: np.ndarray) -> "onnx.ModelProto":
        """Return an ONNX graph up to the features and logits, to be checked on `images`."""
