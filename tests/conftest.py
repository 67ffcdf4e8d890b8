import itertools
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

from steadfit.models import registry
from steadfit.models.backbones import library
from steadfit.models.registry import PINNED_CHECKPOINTS
from steadfit.models.weights import WeightsSource
from tests.support.builders import (
    TINY_PRESETS,
    PreparedDataset,
    prepare_band_dataset,
    write_tiny_preset_weights,
)
from tests.support.projects import Project
from tests.support.sources import SourceBuilder

OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADFIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def random_library_weights(monkeypatch):
    """Build library backbones with random weights in place of pretrained ones."""
    build = library.build_library_backbone
    monkeypatch.setattr(
        library, "build_library_backbone", lambda *arguments: build(*arguments[:-1], None)
    )


@pytest.fixture
def prepare(tmp_path):
    counter = itertools.count()
    return lambda source, **params: PreparedDataset(
        source, tmp_path / f"out{next(counter)}", **params
    )


@pytest.fixture(scope="session")
def prepared_dataset(tmp_path_factory):
    return prepare_band_dataset(tmp_path_factory.mktemp("bands"), 400)


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """A committed project after `dvc repro`, shared by all workers. Do not modify it."""
    base_directory = tmp_path_factory.getbasetemp()
    root = Path(
        base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory, "built"
    )
    with FileLock(f"{root}.lock"):
        if not root.exists():
            project = Project.create(root)
            project.run_command("dvc", "repro")
            project.commit_all()
    return Project(root)


@pytest.fixture
def project(trained_project, tmp_path):
    return trained_project.copy_to(tmp_path / "project")


@pytest.fixture
def source(tmp_path):
    return SourceBuilder(tmp_path)


@pytest.fixture
def tiny_weights(tmp_path, monkeypatch):
    """Replace the preset backbones with tiny random ones, and return their `WeightsSource`."""
    for name, checkpoint in write_tiny_preset_weights(tmp_path / "tiny").items():
        monkeypatch.setitem(PINNED_CHECKPOINTS, name, checkpoint)
    monkeypatch.setattr(registry, "PRESETS", TINY_PRESETS)
    return WeightsSource(tmp_path / "tiny")


@pytest.fixture
def page():
    """A Chromium page. The test fails if it raises an error or requests another host."""
    with sync_playwright() as playwright:
        executable = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(executable).exists():
            abort = pytest.fail if os.environ.get("STEADFIT_NEEDS_BROWSER") else pytest.skip
            abort("This test needs Chromium: run `make browser`, or put it on the PATH.")
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_BROWSER_FLAGS)
        page, errors, urls = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    # A test stops its server while the page is still open, and the page then says so.
    assert not [error for error in errors if "has stopped. Start it again" not in error.message]
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in urls)
