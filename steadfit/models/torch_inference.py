"""Batched inference with a torch model, on prepared images or on their features."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from steadfit.core.torch_setup import get_core_count, open_thread_pool
from steadfit.formats.dataset import Split
from steadfit.formats.features import FeatureSet
from steadfit.models.classifier import Classifier, to_pixels, use_eval_mode
from steadfit.models.hirescam import compute_heatmap
from steadfit.models.inference import FEATURES_VALUE_NAME, LOGITS_VALUE_NAME, SplitOutputs
from steadfit.models.onnx.tracing import trace_to_onnx
from steadfit.models.registry import is_custom
from steadfit.runtime.concurrency import map_in_order

if TYPE_CHECKING:
    import onnx

_MAX_BATCH_SIZE = 2048


class TorchModel:
    """An `InferenceModel` that runs a torch module on the images."""

    def __init__(self, model: Classifier) -> None:
        self.model = model
        self.metadata = model.card

    def predict_split(self, split: Split, features_directory: Path) -> SplitOutputs:
        """Return the logits of `split`, and its features if the backbone is pretrained."""
        # train skips TTA: it is the largest split, and the model was trained on its other views.
        tta = split.name != "train"
        if not self.metadata.pretrained_sha256:
            return SplitOutputs(predict_logits(self.model, split.images, tta).cpu().numpy(), None)
        feature_set = FeatureSet.from_index(split, predict_features(self.model, split.images, tta))
        logits = predict_logits_from_features(self.model, feature_set.features)
        return SplitOutputs(logits.cpu().numpy(), feature_set)

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        with use_eval_mode(self.model):
            return np.asarray(self.model(torch.tensor(images, device=self.model.device)).cpu())

    def extract_features(self, images: np.ndarray) -> np.ndarray:
        return predict_features(self.model, images)

    def compute_heatmap(self, image: np.ndarray, output_index: int) -> np.ndarray | None:
        return compute_heatmap(self.model, image, output_index)

    def build_graph(self, images: np.ndarray) -> "onnx.ModelProto":
        import onnx  # a slow import

        # Trace with another batch size than that of `images`, to detect one that becomes constant.
        example = torch.from_numpy(images[: 2 if len(images) > 2 else 1])
        module = _LogitsAndFeatures(self.model).eval()
        return onnx.load_from_string(
            trace_to_onnx(module, example, LOGITS_VALUE_NAME, FEATURES_VALUE_NAME)
        )


class _LogitsAndFeatures(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.extract_tta_features(to_pixels(image))
        return self.model.forward_head(features), features


def predict_logits(model: Classifier, images: np.ndarray, tta: bool = True) -> Tensor:
    """Return the logits of uint8 N×H×W×C `images`. `tta` enables test-time augmentation."""

    def predict_batch(batch: Tensor) -> Tensor:
        return model.forward(batch) if tta else model.compute_logits(to_pixels(batch))

    logit_batches = _map_batches(model, predict_batch, iterate_image_batches(model, images))
    return _gather_logits(model, logit_batches, len(images))


def predict_logits_from_features(model: Classifier, features: np.ndarray) -> Tensor:
    batches = _iterate_batches(model, features, _MAX_BATCH_SIZE)
    return _gather_logits(model, _map_batches(model, model.forward_head, batches), len(features))


def predict_features(model: Classifier, images: np.ndarray, tta: bool = True) -> np.ndarray:
    """Return the features of uint8 N×H×W×C `images`. `tta` enables test-time augmentation."""

    def extract_batch(batch: Tensor) -> Tensor:
        pixels = to_pixels(batch)
        return (model.extract_tta_features(pixels) if tta else model.extract_features(pixels)).cpu()

    feature_batches = _map_batches(model, extract_batch, iterate_image_batches(model, images))
    return torch.cat([torch.empty(0, model.feature_count), *feature_batches]).numpy()


def iterate_image_batches(model: Classifier, images: np.ndarray) -> Iterator[Tensor]:
    """Yield batches on the model's device, sized for that device's caches."""
    max_pixels = 2**17 if model.device.type == "cpu" else 2**21
    batch_size = max(1, min(_MAX_BATCH_SIZE, max_pixels // model.card.input_area))
    return _iterate_batches(model, images, batch_size)


def _iterate_batches(model: Classifier, rows: np.ndarray, batch_size: int) -> Iterator[Tensor]:
    for start in range(0, len(rows), batch_size):
        yield torch.tensor(rows[start : start + batch_size], device=model.device)


def _map_batches(
    model: Classifier, function: Callable[[Tensor], Tensor], batches: Iterator[Tensor]
) -> Iterator[Tensor]:
    """Apply `function` to `batches` in eval mode, with one batch per thread on a CPU.

    A custom model runs sequentially, since it may not be thread-safe.
    """
    device_type = model.device.type
    use_autocast = torch.is_autocast_enabled(device_type)

    def run_batch(batch: Tensor) -> Tensor:
        with (
            torch.no_grad(),
            torch.autocast(device_type, torch.bfloat16, use_autocast, cache_enabled=False),
        ):
            return function(batch)

    with use_eval_mode(model):
        if device_type != "cpu" or is_custom(model.card.architecture.name):
            yield from map(run_batch, batches)
            return
        # Each thread holds activations in memory, so large images get fewer threads.
        thread_count = min(get_core_count(), max(1, 2**23 // model.card.input_area))
        with open_thread_pool(thread_count) as pool:
            yield from map_in_order(pool, run_batch, batches, max_pending=2 * thread_count)


def _gather_logits(model: Classifier, batches: Iterator[Tensor], image_count: int) -> Tensor:
    """Copy `batches` into one preallocated tensor, so that the logits are not in memory twice."""
    shape = image_count, len(model.card.classes)
    logits = torch.empty(shape, dtype=model.logits_dtype, device=model.device)
    offset = 0
    for batch in batches:
        logits[offset : offset + len(batch)] = batch
        offset += len(batch)
    return logits
