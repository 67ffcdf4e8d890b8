"""Fixtures for projects whose source has no labels."""

import pytest

from tests.support.builders import make_band_image, save_image


@pytest.fixture
def photos(tmp_path):
    """A directory of 90 unlabeled images. Each file name starts with its true class index."""
    for index in range(90):
        pixels = make_band_image(index % 3, index, size=48, channels=3)
        save_image(tmp_path / f"photos/{index % 3}-{index}.png", pixels)
    return tmp_path / "photos"


@pytest.fixture
def unlabeled_project(project, photos):
    """A committed project with tiny backbones and `photos` as its source."""
    project.use_tiny_backbones()
    project.set_params(input_size=56, export=[], tensorboard=False, data={"source": str(photos)})
    project.set_params(data={"test_fraction": "auto"})
    project.commit_all()
    return project
