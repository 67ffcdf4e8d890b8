"""The embed stage in several processes on loopback, compared with a single process."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.builders import write_class_directories
from tests.support.projects import linux_only, run_stage_on_nodes

pytestmark = linux_only

MODEL_PATH = "models/model.safetensors"


@pytest.fixture(scope="module")
def reference_project(trained_project, tmp_path_factory):
    """A project of 120 color images, trained in one process. Tests must not modify it."""
    project = trained_project.copy_to(tmp_path_factory.mktemp("reference") / "project")
    project.use_tiny_backbones()
    write_class_directories(
        project.root / "data/color", ("a", "b", "c"), images_per_class=40, channels=3
    )
    project.set_params(threads="auto", data={"source": "data/color", "image_size": [24, 32]})
    project.run_command("dvc", "repro", "train")
    return project


def read_feature_files(project):
    return {path.name: path.read_bytes() for path in project.root.glob("models/features/*")}


def delete_cached_features(project, sql_condition):
    """Simulate a run that was killed before it cached the rows that match `sql_condition`."""
    shutil.rmtree(project.root / "models/features")
    (project.root / MODEL_PATH).unlink()
    for cache_path in project.root.glob("runs/features/*.sqlite"):
        with closing(sqlite3.connect(cache_path)) as database, database:
            database.execute(f"DELETE FROM kept WHERE {sql_condition}")


def test_two_processes_give_identical_features_and_model(reference_project, tmp_path):
    project = reference_project.copy_to(tmp_path / "project")
    project.set_params(nproc=2)
    assert "embed" not in project.get_stale_stages()
    delete_cached_features(project, "rowid > 19")
    output = project.run_stage("embed")
    assert output.count("101 of 120 images are new") == 2 and "2 processes share" in output
    assert read_feature_files(project) == read_feature_files(reference_project)
    assert "One process fits the head" in project.run_stage("train")
    assert project.read_bytes(MODEL_PATH) == reference_project.read_bytes(MODEL_PATH)


def test_error_on_every_rank_is_printed_once(reference_project, tmp_path):
    project = reference_project.copy_to(tmp_path / "project")
    project.set_params(nproc=2, weights_folder="missing")
    output = project.run_stage("embed", expect_failure=True)
    assert output.count("error:") == output.count("holds no .safetensors file") == 1


def test_nodes_merge_caches_and_compute_only_uncached_features(reference_project, tmp_path):
    nodes = [reference_project.copy_to(tmp_path / name) for name in ("first", "second")]
    delete_cached_features(nodes[0], "rowid > 50")
    delete_cached_features(nodes[1], "rowid <= 30 OR rowid > 75")
    main_output, other_output = run_stage_on_nodes(nodes, "embed")
    assert "45 of 120 images are new" in main_output and "images are new" not in other_output
    for node in nodes:
        assert read_feature_files(node) == read_feature_files(reference_project)
    run_stage_on_nodes(nodes, "train")
    assert nodes[0].read_bytes(MODEL_PATH) == reference_project.read_bytes(MODEL_PATH)
    assert not (nodes[1].root / MODEL_PATH).exists()


@pytest.mark.parametrize("mismatch", ["features", "images"])
def test_mismatched_nodes_are_rejected(reference_project, tmp_path, mismatch):
    nodes = [reference_project.copy_to(tmp_path / name) for name in ("first", "second")]
    if mismatch == "features":
        with (nodes[1].root / "steadfit/models/environment.py").open("a") as file:
            file.write("_get_processor_name = lambda: 'another'\n")
    else:
        prepared_directory = nodes[1].root / "data/prepared"
        shutil.copyfile(prepared_directory / "test.npy", prepared_directory / "val.npy")
    assert all(f"different {mismatch}" in output for output in run_stage_on_nodes(nodes, "embed"))
