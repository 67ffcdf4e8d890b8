"""Review's estimate equals the one that the stages compute from the same source and decisions."""

import importlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

from steadfit.core.io import read_json, read_record, write_json
from steadfit.core.params import load_params
from steadfit.data.duplicates import transformed
from steadfit.evaluation.results import EvaluationResults
from steadfit.models import selection
from steadfit.models.selection import BackboneSpec
from steadfit.review import background, probe
from steadfit.review.background import BackgroundWorker
from steadfit.review.image_set import LabelEdit
from steadfit.review.session import open_review_session
from steadfit.review.store import DecisionStore
from tests.support.builders import make_smooth_images, save_image

IMAGE_COUNT = 72
CLASS_NAMES = "oak", "elm", "ash"
LABEL_FUNCTIONS = {
    "class": lambda level: [CLASS_NAMES[level]],
    "tags": lambda level: list(CLASS_NAMES[:level]),
    "number": lambda level: [str(1.5 * level)],
}


@pytest.fixture(autouse=True)
def project_root(tmp_path, monkeypatch, tiny_weights):
    """Change to a project directory in which the stages and review run in process, without DVC."""
    root = tmp_path / "project"
    subprocess.run(["git", "init", "--quiet", root], check=True)
    write_json(root / "dvc.yaml", {"stages": {"train": {"deps": []}}})
    monkeypatch.chdir(root)
    monkeypatch.setattr(DecisionStore, "initialize_dvc_file", lambda store: None)
    monkeypatch.setattr("stages.extract.plot_sample_grid", lambda *arguments: None)
    monkeypatch.setattr("steadfit.evaluation.evaluate.write_plots", lambda *arguments: None)


def write_params(data=(), **values):
    params = {
        "data": {"source": "../photos", **dict(data)},
        "effort": "low",
        "input_size": 56,
        "weights_folder": "../tiny",
        "tensorboard": False,
        "threads": 1,
        "num_workers": 1,
    }
    write_json(Path("params.yaml"), params | values)


def write_photos(is_labeled=False, mirrored_count=0):
    """Write images named LEVEL-INDEX.png. The level adds a faint band, so some are mispredicted."""
    for index, pixels in enumerate(make_smooth_images(IMAGE_COUNT, seed=0, size=48)):
        level = index % 3
        pixels = pixels // 2
        pixels[16 * level : 16 * level + 16] += 10
        directory = Path("../photos", CLASS_NAMES[level] if is_labeled else "")
        save_image(directory / f"{level}-{index}.png", pixels)
        if index < mirrored_count:
            save_image(directory / f"{level}-{index}-mirrored.png", pixels[:, ::-1].copy())


def label_images(session, rows):
    """Label `rows` by their file names. One in four is not a random sample, and only trains."""
    image_set = session.image_set
    image_set.is_holdout = lambda row: row % 4 > 0
    make_label = LABEL_FUNCTIONS[image_set.task]
    levels = {row: int(Path(image_set.entries[row].sample.id).name[0]) for row in rows}
    image_set.record_decisions([LabelEdit(row, make_label(levels[row]), True) for row in rows])


def fit_probe(session):
    for _ in session.extract_features():
        pass
    session.refit_probe()
    return session.probe


def run_stages(*names):
    for name in names:
        importlib.import_module(f"stages.{name}").main(load_params(Path("params.yaml")))


def assert_equals_pipeline_estimate(snapshot):
    """Run the stages, compare their cross-validation scores with `snapshot`'s, and return them."""
    run_stages("extract", "normalize", "embed", "train", "evaluate")
    paths = map(Path, ("data/prepared", "models/features", "reports/logits.npz"))
    results = EvaluationResults.load(*paths)
    estimate, scores = snapshot.estimate, results.held_out["crossval"].scores
    expected_value = getattr(scores, scores.primary_metric_name)
    assert (estimate.value, estimate.low, estimate.high, estimate.scored_count) == (
        expected_value,
        *scores.confidence_interval,
        scores.images,
    )
    assert np.array_equal(snapshot.results.logits["crossval"], results.logits["crossval"])
    assert snapshot.is_pipeline_model
    assert expected_value not in (0, 1), "a saturated metric would hide a difference"
    return scores


@pytest.mark.parametrize("task", LABEL_FUNCTIONS)
def test_estimate_equals_the_pipelines_for_each_task(task):
    write_photos()
    write_params(data={"task": task})
    with open_review_session(Path.cwd()) as session:
        label_images(session, range(6, IMAGE_COUNT))
        session.image_set.record_decisions([LabelEdit(7, None)])
        snapshot = fit_probe(session)
    assert_equals_pipeline_estimate(snapshot)


def test_group_pattern_applies_to_an_unlabeled_source():
    for group, pixels in enumerate(make_smooth_images(18, seed=1, size=48)):
        # A group has one brightness, which predicts its class only by memorization.
        for index, noise in enumerate(make_smooth_images(4, seed=group + 2, size=48)):
            image = pixels // 16 + noise // 16 + np.uint8(12 * group)
            save_image(Path(f"../photos/{group % 3}-patient{group}-{index}.png"), image)
    write_params(data={"group": r"patient\d+"})
    with open_review_session(Path.cwd()) as session:
        label_images(session, range(IMAGE_COUNT))
        snapshot = fit_probe(session)
        group_count = len(set(session.group_ids))
    assert assert_equals_pipeline_estimate(snapshot).units <= group_count <= 18


@pytest.mark.parametrize(
    "params", [{"seed": 5, "penalty": 7}, {"effort": "high"}, {"miss_cost": {"elm": 8}}], ids=str
)
def test_estimate_follows_the_training_params(params):
    write_photos(is_labeled=True)
    write_params(**params)
    with open_review_session(Path.cwd()) as session:
        snapshot = fit_probe(session)
    assert_equals_pipeline_estimate(snapshot)


def test_probe_is_fitted_while_only_the_sources_val_has_a_class():
    write_photos(is_labeled=True)
    for name, split in zip(CLASS_NAMES, ("train", "train", "val"), strict=True):
        Path("../photos", split).mkdir(exist_ok=True)
        Path("../photos", name).rename(f"../photos/{split}/{name}")
    write_params(data={"test_fraction": 0})
    with open_review_session(Path.cwd()) as session:
        assert fit_probe(session).estimate.scored_count == IMAGE_COUNT * 2 // 3


def test_label_that_the_group_pattern_does_not_match_is_reported_until_it_is_undone():
    write_photos()
    write_params(data={"group": r"-(\d\d)\."})
    with open_review_session(Path.cwd()) as session:
        rows = range(IMAGE_COUNT)
        label_images(session, [row for row in rows if session.image_set.entries[row].sample.group])
        label_images(session, rows)
        assert fit_probe(session) is None
        assert "does not match 10 images" in session.probe_error
        session.image_set.undo_event(session.image_set.decisions.events[-1].id)
        session.refit_probe()
        assert session.probe and session.probe_error is None


def test_mirrored_duplicates_form_groups_and_are_aligned_once(monkeypatch):
    write_photos(is_labeled=True, mirrored_count=24)
    write_params()
    with open_review_session(Path.cwd()) as session:
        fit_probe(session)
        image_set = session.image_set
        with monkeypatch.context() as patch:
            patch.setattr(transformed, "_align_center_box", lambda *_: pytest.fail("aligned again"))
            image_set.record_decisions([LabelEdit(0, image_set.label_states[0].label)])
            session.refit_probe()
    scores = assert_equals_pipeline_estimate(session.probe)
    assert read_json(Path("models/features/train.json"))["near_copies"]
    assert scores.units < scores.images


def test_penalty_search_is_deferred_until_the_worker_is_idle(monkeypatch):
    monkeypatch.setattr(probe, "MAX_LABELS_FOR_IMMEDIATE_PENALTY_SEARCH", 10)
    monkeypatch.setattr(background, "_IDLE_TIMEOUT_SECONDS", 0)
    write_photos()
    write_params(data={"task": "number"})
    with open_review_session(Path.cwd()) as session:
        label_images(session, range(IMAGE_COUNT))
        fit_probe(session).metadata.params["penalty"] = 1000
        worker, published_penalties = BackgroundWorker(session), []

        def record_penalty():
            published_penalties.append(session.probe.metadata.params["penalty"])
            worker._is_stopping = not session.probe.is_provisional
            if worker._is_stopping:
                worker.request_refit()

        monkeypatch.setattr(session, "list_issues", record_penalty)
        worker.request_refit()
        worker._run_refit_loop()
    assert published_penalties[0] == 1000 > published_penalties[1]
    assert worker.fitted_label_version == session.image_set.version
    assert worker.estimate == session.probe.estimate
    assert_equals_pipeline_estimate(session.probe)


@pytest.mark.parametrize("excess_count", [0, 1])
def test_review_and_normalize_select_the_same_taps(monkeypatch, excess_count):
    write_photos(is_labeled=True)
    write_params()
    run_stages("extract")
    train_count = read_json(Path("metrics/extract.json"))["images"]["train"]
    assert train_count < IMAGE_COUNT
    monkeypatch.setattr(selection, "MAX_IMAGES_FOR_ALL_TAPS", train_count - excess_count)
    run_stages("normalize")
    expected = read_record(BackboneSpec, Path("models/body.json")).architecture
    assert all(tap.is_global for tap in expected.taps) == bool(excess_count)
    with open_review_session(Path.cwd()) as session:
        assert session.features.metadata.architecture == expected


@pytest.mark.parametrize(
    "params",
    [{"model": "convnet", "effort": "normal"}, {"finetune": "full"}, {"epochs": 3}],
    ids=str,
)
def test_probe_stands_in_for_another_model(params):
    write_photos(is_labeled=True)
    write_params(**params)
    with open_review_session(Path.cwd()) as session:
        snapshot = fit_probe(session)
    assert snapshot.estimate and not snapshot.is_pipeline_model
