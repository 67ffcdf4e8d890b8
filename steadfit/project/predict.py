"""`steadfit predict`: the runtime's command, plus the project's model, archives and progress."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import IO

from steadfit.core.io import create_temp_directory, find_project_root, open_atomic, read_json
from steadfit.core.progress import tqdm
from steadfit.data import archives
from steadfit.data.decoding import map_images
from steadfit.data.privacy import check_output_is_gitignored
from steadfit.formats.model import read_model_metadata
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.decoding import UnreadableImage
from steadfit.runtime.postprocess import Prediction
from steadfit.runtime.predict_command import ImagePaths, PredictCommand, find_images_in_directory
from steadfit.runtime.predictor import WORKER_COUNT, Predictor


def load_predictor(model_path: Path | None) -> Predictor:
    """Load the ONNX file at `model_path`, or else the current project's, unless that is stale."""
    if model_path:
        return Predictor(model_path)
    models_directory = (find_project_root() or Path()) / "models"
    predictor = Predictor(models_directory / "model.onnx")
    # If export is off or has failed, DVC leaves an earlier run's ONNX file in the workspace.
    weights_path = models_directory / "model.safetensors"
    if weights_path.exists() and read_model_metadata(weights_path) != predictor.card:
        raise _build_stale_model_error(weights_path)
    calibration_path = models_directory / "calibration.json"
    calibration = predictor.postprocessor.calibration
    if calibration_path.exists() and read_json(calibration_path) != calibration:
        raise _build_stale_model_error(calibration_path)
    return predictor


def _build_stale_model_error(newer_path: Path) -> SteadfitError:
    return SteadfitError(
        f"models/model.onnx is from an earlier run than models/{newer_path.name}. Run `dvc repro` "
        "with `export: [onnx]`, or pass --model to use it anyway."
    )


def check_outputs_are_gitignored(
    csv_path: Path | None, json_path: Path | None, heatmap_directory: Path | None
) -> None:
    """Raise if git could commit an output, since outputs hold the user's images or file names."""
    if table_path := csv_path or json_path:
        check_output_is_gitignored(table_path, "--csv" if csv_path else "--json")
    if heatmap_directory:
        check_output_is_gitignored(heatmap_directory / "NAME.heat.png", "--explain")


class ProjectPredictCommand(PredictCommand):
    """Adds archive inputs, multiprocess decoding, a progress bar and atomic writes."""

    # Called with each image's display name, file path and prediction.
    on_result: Callable[[str, str, Prediction], None] | None = None

    def run(self, paths: Sequence[Path], top_k: int, threshold: float) -> int:
        with ExitStack() as self._temp_directories:
            return super().run(paths, top_k, threshold)

    def find_images(self, path: Path) -> ImagePaths:
        if path.is_dir() or not archives.is_archive(path):
            return super().find_images(path)
        directory = self._temp_directories.enter_context(create_temp_directory()) / "files"
        return find_images_in_directory(archives.unpack_archive(path, directory), display_path=path)

    def predict(self, images: ImagePaths) -> Iterator[Prediction | UnreadableImage]:
        # Decode in processes, since threads that decode small images mostly wait for the GIL.
        decoded_images = map_images(
            self.predictor.card.preprocessing.load, list(images.values()), WORKER_COUNT
        )
        results = zip(images, self.predictor.predict_many(decoded_images), strict=True)
        prints_rows_to_terminal = not self.output_path and sys.stdout.isatty()
        show_progress = len(images) > 1 and not prints_rows_to_terminal and sys.stderr.isatty()
        for name, result in tqdm(
            results, total=len(images), disable=not show_progress, leave=False
        ):
            if self.on_result and isinstance(result, Prediction):
                self.on_result(name, images[name], result)
            yield result

    def open_output(self, path: Path) -> AbstractContextManager[IO[bytes]]:
        return open_atomic(path)

    def report_failure(self, message: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            super().report_failure(message)
