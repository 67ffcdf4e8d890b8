"""The disk cache of decoded images, and its invalidation."""

import cProfile
import pstats
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from steadfit.core.params import DataParams
from steadfit.data import decoding
from steadfit.data.decoding import ImageDecoder
from steadfit.data.extraction import extract_dataset
from steadfit.data.sources import open_source
from steadfit.runtime.images import preprocessing
from tests.support.builders import make_band_image, save_image, write_class_directories


@pytest.fixture
def run_extract(tmp_path, monkeypatch):
    """A function that runs extract, and returns its files' contents and the decoded file count."""
    source = write_class_directories(tmp_path / "photos", size=80)
    save_image(source / "cat/small.png", make_band_image(0, 99))
    save_image(source / "cat/16-bit.png", make_band_image(0, 98, size=80).astype(np.uint16) * 257)
    opened_files = []
    open_image = preprocessing.open_image

    def record_and_open_image(file):
        opened_files.append(file)
        return open_image(file)

    monkeypatch.setattr(preprocessing, "open_image", record_and_open_image)

    def run_extract(use_cache=True, **overrides):
        opened_files.clear()
        params = DataParams(source=source, **overrides)
        decoder = ImageDecoder(1, tmp_path / "decode_cache" if use_cache else None)
        with open_source(params) as manifest:
            extract_dataset(manifest, params, tmp_path / "out", decoder)
        contents = {path.name: path.read_bytes() for path in tmp_path.glob("out/*")}
        return contents, len(opened_files)

    return run_extract


def test_cache_decodes_only_changed_files_and_gives_identical_output(run_extract, tmp_path):
    assert run_extract() == run_extract(use_cache=False)
    (tmp_path / "photos/cat/0-0.png").rename(tmp_path / "photos/dog/moved.png")
    save_image(tmp_path / "photos/cat/0-1.png", make_band_image(0, 77, size=80))
    contents, decoded_count = run_extract()
    assert contents == run_extract(use_cache=False)[0]
    assert decoded_count == 2  # the edited file, and small.png, which is too small to cache
    assert run_extract(image_size=40) == run_extract(use_cache=False, image_size=40)


def test_corrupt_entry_is_decoded_again(run_extract, tmp_path):
    expected, _ = run_extract()
    for path in tmp_path.glob("decode_cache/*"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE kept SET content = zeroblob(length(content)) WHERE rowid < 4")
    assert run_extract() == (expected, 1 + 3)


def test_cache_key_covers_every_module_that_decode_jobs_run(run_extract, tmp_path, monkeypatch):
    save_image(tmp_path / "photos/dog/lossy.jpg", make_band_image(1, 97, size=300, channels=3))
    save_image(tmp_path / "photos/dog/lossy.avif", make_band_image(1, 96, size=80, channels=3))
    profiler = cProfile.Profile()

    def profile_job(_decoder, job, images, _progress_label=""):
        with profiler:
            results = list(map(job.function, images))
            for content in filter(None, map(job.serialize, results)):
                job.deserialize(content)
        return iter(results)

    monkeypatch.setattr(ImageDecoder, "map", profile_job)
    run_extract(image_size=40)

    package_directory = decoding._PACKAGE_DIRECTORY
    executed_files = {Path(file) for file, _, _ in pstats.Stats(profiler).stats}
    modules = {
        file.relative_to(package_directory)
        for file in executed_files
        if file.is_relative_to(package_directory)
    }
    assert {Path("data/scan.py"), Path("runtime/images/preprocessing.py")} <= modules
    unhashed_modules = {
        module
        for module in modules
        if not any(map(module.is_relative_to, decoding._JOB_CODE_PATHS))
    }
    assert not unhashed_modules


def test_missing_job_code_path_raises(run_extract, monkeypatch):
    monkeypatch.setattr(decoding, "_JOB_CODE_PATHS", (*decoding._JOB_CODE_PATHS, "data/moved.py"))
    with pytest.raises(FileNotFoundError, match=r"moved\.py"):
        run_extract()
