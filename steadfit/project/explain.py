"""`steadfit predict --explain`: write a class activation heatmap for each image."""

import math
import sys
from pathlib import Path

from PIL import Image

from steadfit.core.io import find_project_root, open_atomic
from steadfit.core.params import Params, load_params
from steadfit.formats.model import read_model_metadata
from steadfit.models.cam import overlay_heatmap
from steadfit.models.loading import load_trained_model
from steadfit.models.registry import is_custom
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.bit_depth import to_pil_image
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.postprocess import Prediction
from steadfit.runtime.predictor import Predictor

_MIN_HEATMAP_SIZE = 224  # pixels, on the longer edge
_MAX_NAME_LENGTH = 150  # characters, since file systems limit the length of a name


class HeatmapWriter:
    """Writes heatmaps. Requires the .safetensors file from which the ONNX file was exported."""

    def __init__(self, predictor: Predictor, output_directory: Path) -> None:
        weights_path = predictor.path.with_suffix(".safetensors")
        if not weights_path.is_file() or read_model_metadata(weights_path) != predictor.card:
            raise SteadfitError(
                f"--explain needs {weights_path}: the models/model.safetensors from which "
                f"{predictor.path.name} was exported."
            )
        self.metadata = predictor.card
        model = load_trained_model(weights_path, _build_loading_params(self.metadata))
        self.compute_heatmap = model.compute_heatmap
        self.output_directory = output_directory

    def write_heatmap(self, name: str, file: str, prediction: Prediction) -> None:
        """Write a PNG with the preprocessed image on the left, and its heatmap on the right."""
        pixels = self.metadata.preprocessing.load(file)
        heatmap = self.compute_heatmap(pixels, self._select_output_index(prediction))
        if heatmap is None:
            raise SteadfitError(
                f"--explain needs a spatial feature map, and {self.metadata.architecture.name} has "
                "no layer with one."
            )
        image = to_pil_image(pixels)
        scale = math.ceil(_MIN_HEATMAP_SIZE / max(image.size))
        image = image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)
        canvas = Image.new("RGB", (2 * image.width, image.height))
        canvas.paste(image)
        canvas.paste(overlay_heatmap(image, heatmap), (image.width, 0))
        with open_atomic(self._find_unused_path(Path(name).name)) as output_file:
            canvas.save(output_file, "PNG")

    def _select_output_index(self, prediction: Prediction) -> int:
        """Return the index of the predicted class, or else of the largest output."""
        classes = self.metadata.classes
        if prediction.label in classes:
            return classes.index(prediction.label)
        return int(prediction.outputs.argmax())

    def _find_unused_path(self, name: str) -> Path:
        """Avoid overwriting: image names can repeat, and the directory may hold user files."""
        stem = f"{name[-_MAX_NAME_LENGTH:]}.heat"
        path = self.output_directory / f"{stem}.png"
        counter = 1
        while path.exists():
            counter += 1
            path = self.output_directory / f"{stem}-{counter}.png"
        return path


def _build_loading_params(metadata: ModelMetadata) -> Params:
    """Take a custom model's function from params.yaml, so that a model file alone runs no code."""
    root = find_project_root()
    if root is None or not is_custom(metadata.architecture.name):
        return Params(device="cpu")
    sys.path.insert(0, str(root))
    return Params(device="cpu", model=load_params(root / "params.yaml").model)
