"""Building small sources, and running the commands that their error messages suggest."""

import csv
import io
import re
import shlex
import zlib

import numpy as np
import pytest
import yaml
from dvc.utils.cli_parse import to_path_overrides
from dvc.utils.hydra import apply_overrides

from steadfit.core.params import DataParams, load_params
from steadfit.data.sources import open_source
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT, PreparedDataset, save_image

DEFAULT_CLASS_NAMES = "oak", "elm"
TAG_SETS = (["oak"], ["elm"], ["elm", "oak"], ["red ash"], ["elm", "oak", "red ash"])


class SourceBuilder:
    """Writes images and tables into a source directory, and runs the extract stage on it."""

    def __init__(self, base_directory):
        self.base_directory = base_directory
        self.root = base_directory / "source"
        self.run_count = 0
        self.root.mkdir()

    def write_images(self, pattern, count=6):
        """Write `count` distinct images, and return their paths. `{}` in `pattern` is the index."""
        paths = [pattern.format(index) for index in range(count)]
        for path in paths:
            save_image(self.root / path, make_noise_image(path))
        return paths

    def write_class_images(self, pattern, count=6, class_names=DEFAULT_CLASS_NAMES):
        """Write `count` images per class. `CLASS` in `pattern` is replaced by the class name."""
        return [
            path
            for class_name in class_names
            for path in self.write_images(pattern.replace("CLASS", class_name), count)
        ]

    def write_lines(self, name, *lines, encoding="utf-8"):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))

    def write_label_table(self, name, header, images, row_template="{image},{tree}", **options):
        """Write one row per image, below `header` unless it is empty.

        The fields of `row_template` are `image`, its `stem`, the row index `n`, and `tree`, the
        label from `make_alternating_labels`.
        """
        lines = [
            row_template.format(
                image=image,
                stem=image.split("/")[-1][:-4],
                tree=DEFAULT_CLASS_NAMES[index % 2],
                n=index,
            )
            for index, image in enumerate(images)
        ]
        self.write_lines(name, *([header, *lines] if header else lines), **options)

    def write_csv(self, name, *rows):
        """Write `rows` as a CSV file, quoting cells where necessary."""
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(rows)
        self.write_lines(name, *buffer.getvalue().splitlines())

    def copy_file(self, source_path, target_path):
        (self.root / target_path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / target_path).write_bytes((self.root / source_path).read_bytes())

    def read_manifest(self, **params):
        with open_source(DataParams(**{"source": self.root} | params)) as manifest:
            return manifest

    def run_extract(self, **params):
        """Run extract with the data.* `params`, and return the `PreparedDataset`."""
        self.run_count += 1
        return PreparedDataset(
            **{"source": self.root} | params,
            output_directory=self.base_directory / f"out{self.run_count}",
        )

    def assert_extract_fails(self, message_pattern, **params):
        """Assert that extract raises a matching error. Return the result of each suggested fix."""
        with pytest.raises(SteadfitError, match=message_pattern) as error_info:
            self.run_extract(**params)
        self.error_message = str(error_info.value)
        return self.apply_suggested_overrides(self.error_message, **params)

    def apply_suggested_overrides(self, message, **params):
        """Run extract for each command in `message`. Return the datasets, keyed by `-S` options.

        The options are split as by a shell, and written to params.yaml by DVC.
        """
        datasets = {}
        params_path = self.base_directory / "params.yaml"
        for options in re.findall(r"^ +dvc exp run (.*)$", message, re.MULTILINE):
            values = yaml.safe_load((REPOSITORY_ROOT / "params.yaml").read_text())
            values["data"] |= {"source": self.root} | params
            values["data"]["source"] = str(values["data"]["source"])
            params_path.write_text(yaml.safe_dump(values))
            [overrides] = to_path_overrides(shlex.split(options)[1::2]).values()
            apply_overrides(params_path, overrides)
            datasets[options] = self.run_extract(**dict(load_params(params_path).data))
        return datasets


def make_noise_image(key, size=8, level_count=256):
    """Return a `size`×`size`×1 image of random values below `level_count`, seeded by `key`."""
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    return rng.integers(0, level_count, (size, size, 1), "u1")


def make_alternating_labels(images):
    """Return the labels that `SourceBuilder.write_label_table` writes for `images`."""
    return {image: DEFAULT_CLASS_NAMES[index % 2] for index, image in enumerate(images)}


def make_alternating_tags(images):
    """Assign the entries of `TAG_SETS` to `images` cyclically."""
    return {image: TAG_SETS[index % len(TAG_SETS)] for index, image in enumerate(images)}


def join_tags(tags_by_image):
    """Join the tags of each image with semicolons, as in manifest.csv."""
    return {image: ";".join(tags) for image, tags in tags_by_image.items()}


def get_split_ids(dataset, split):
    """Return the ids of the images in `split`."""
    return {image_id for image_id, name in dataset.split_by_id.items() if name == split}
