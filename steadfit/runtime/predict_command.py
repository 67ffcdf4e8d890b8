"""The `predict` command: from image files and directories to a table of predictions."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from .errors import SteadfitError, format_sample
from .images.decoding import UnreadableImage, is_camera_raw
from .images.discovery import is_image_file, partition_image_files, walk_following_symlinks
from .postprocess import Prediction
from .prediction_table import (
    PredictionRow,
    TableLayout,
    print_prediction_table,
    write_prediction_csv,
    write_prediction_json,
)
from .predictor import Predictor

ImagePaths = dict[str, str]  # maps each image's display path to the path of its file


class PredictCommand:
    """The command of a packed model. A project's subclass adds archives, workers and progress."""

    def __init__(self, predictor: Predictor, csv_path: Path | None, json_path: Path | None) -> None:
        if csv_path and json_path:
            raise SteadfitError("--csv and --json are mutually exclusive. Pass only one.")
        self.predictor = predictor
        self.output_path = csv_path or json_path
        self._write_table = write_prediction_csv if csv_path else write_prediction_json
        self._failure_count = 0
        if self.output_path and self.output_path.is_file() and is_image_file(str(self.output_path)):
            raise SteadfitError(
                f"{self.output_path} is an image. --csv and --json take the path of an output file."
            )

    def run(self, paths: Sequence[Path], top_k: int, threshold: float) -> int:
        """Print or write one row per image, and return the number of unreadable inputs."""
        layout = TableLayout(self.predictor, top_k, threshold)
        images: ImagePaths = {}
        for path in paths:
            try:
                images |= self.find_images(path)
            except SteadfitError as error:
                self.report_failure(str(error))

        rows = self._generate_rows(layout, images)
        if images and self.output_path:
            with self.open_output(self.output_path) as file:
                self._write_table(file, layout.header, rows)
        elif images:
            print_prediction_table(layout, rows, path_width=max(map(len, images)))
        return self._failure_count

    def find_images(self, path: Path) -> ImagePaths:
        """Return the images under the directory `path`, or `path` itself if it is not one."""
        if path.is_dir():
            return find_images_in_directory(path, display_path=path)
        return {str(path): str(path)}

    def predict(self, images: ImagePaths) -> Iterator[Prediction | UnreadableImage]:
        """Yield one result for each of `images`, in order."""
        return self.predictor.predict_many(images.values())

    def open_output(self, path: Path) -> AbstractContextManager[IO[bytes]]:
        """Open the CSV or JSON file for writing."""
        return path.open("wb")

    def report_failure(self, message: str) -> None:
        """Count one unreadable input, and print `message` to stderr."""
        self._failure_count += 1
        print(f"error: {message}", file=sys.stderr)

    def _generate_rows(self, layout: TableLayout, images: ImagePaths) -> Iterator[PredictionRow]:
        for display_path, result in zip(images, self.predict(images), strict=True):
            if isinstance(result, UnreadableImage):
                self.report_failure(f"{display_path}: {result.reason}")
            else:
                yield layout.build_row(display_path, result)


def find_images_in_directory(directory: Path, display_path: Path) -> ImagePaths:
    """Find the images under `directory`, and print a warning for each kind of skipped file.

    `display_path` replaces `directory` in the paths that the user sees.
    """
    walk_result = walk_following_symlinks(directory)
    raw_paths = {path for path in walk_result.files if is_camera_raw(path)}
    image_paths, other_paths = partition_image_files(
        directory, [path for path in walk_result.files if path not in raw_paths]
    )
    other_paths += sorted(raw_paths)
    if not image_paths:
        raise SteadfitError(f"{display_path} contains no images.")
    warnings = walk_result.format_warnings()
    if other_paths:
        warnings.append(
            f"Skipped {len(other_paths):,} files that are not images "
            f"({format_sample(other_paths)})."
        )
    for warning in warnings:
        print(warning, file=sys.stderr)
    return {f"{display_path}/{path}": f"{directory}/{path}" for path in image_paths}
