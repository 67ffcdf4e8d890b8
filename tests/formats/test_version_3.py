"""Files stored by release 0.3.0 still load, with the same results.

Commit 651cb1a wrote version-3/ from generated 16×16 images. Its pretrained backbones are tiny, with
the weights of `generate_tensor`. expected.json holds that commit's outputs for images.npy.
Never regenerate these files.
"""

import csv
import hashlib
import json
import math
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch

import steadfit
from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.formats import decisions
from steadfit.formats.dataset import DatasetInfo, ReviewMetadata, Split, load_image_ids
from steadfit.formats.features import load_near_duplicates, load_splits, save_feature_metadata
from steadfit.formats.model import read_model_metadata
from steadfit.formats.outcomes import RunPredictions
from steadfit.models import int8
from steadfit.models.loading import FrozenModel
from steadfit.models.ood import load_ood_detector
from steadfit.project.template import ReleaseManifest
from steadfit.review.store import DecisionStore
from steadfit.runtime.metadata import METADATA_KEY, ModelMetadata

FIXTURES = Path(__file__).with_name("version-3")
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
IMAGES = np.load(FIXTURES / "images.npy")
ANNOTATION_LOG = FIXTURES / "decisions.jsonl"
CLASSES = ("cat", "dog", "renard é")
# On another CPU, an activation may round to the next int8 level.
INT8_TOLERANCE = 0.25


def generate_tensor(name, shape):
    """Return values that depend on no library's random number generator."""
    values = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
    is_scale = len(shape) == 1 and not name.endswith("bias")
    return (values / 1024 + is_scale).astype(np.float32).reshape(shape)


def read_stored_metadata(name):
    """Return the metadata JSON of the model `name` as a dict, exactly as the release wrote it."""
    with safetensors.safe_open(FIXTURES / name / "model.safetensors", "numpy") as file:
        return json.loads(file.metadata()[METADATA_KEY])


def add_unknown_key(record, location):
    """Add a key to the nested dict that the keys and indices in `location` select in `record`."""
    for key in location:
        record = record[key]
    record["unknown_key"] = True


def assert_expected_logits(model, name):
    logits = model(torch.tensor(IMAGES)).detach()
    tolerance = INT8_TOLERANCE if name == "int8" else 1e-3
    np.testing.assert_allclose(logits, EXPECTED["models"][name]["logits"], atol=tolerance)


@pytest.mark.parametrize("name", EXPECTED["models"])
@pytest.mark.usefixtures("tiny_weights")
def test_safetensors_model_gives_the_recorded_logits(name):
    model = steadfit.load_model(FIXTURES / name / "model.safetensors")
    assert_expected_logits(model, name)
    assert model.card.classes == CLASSES
    assert model.card.backbone_key == EXPECTED["models"][name]["backbone_key"]
    assert model.card.frozen_backbone == (name != "convnet")
    assert bool(model.card.architecture.network_taps) == (name == "quarters")
    assert model.card.architecture.flip_aware_head == (name == "convnet")


@pytest.mark.parametrize(("name", "tolerance"), [("int8", INT8_TOLERANCE / 5), ("quarters", 1e-4)])
def test_onnx_model_gives_the_recorded_predictions(name, tolerance):
    predictions = steadfit.Predictor(FIXTURES / name / "model.onnx").predict_many(list(IMAGES))
    for actual, expected in zip(predictions, EXPECTED["models"][name]["predictions"], strict=True):
        np.testing.assert_allclose(actual.outputs, expected["outputs"], atol=tolerance)
        assert (actual.label, actual.unfamiliar) == (expected["label"], expected["unfamiliar"])


def test_int8_model_without_body_onnx_rebuilds_a_graph_with_the_stored_hash(tmp_path, monkeypatch):
    weight_paths = {}
    for backbone, shapes in json.loads((FIXTURES / "weight-shapes.json").read_bytes()).items():
        weight_paths[backbone] = tmp_path / f"{Path(backbone).name}.safetensors"
        tensors = {name: generate_tensor(name, shape) for name, shape in shapes.items()}
        safetensors.numpy.save_file(tensors, weight_paths[backbone])
    monkeypatch.setattr(int8, "WeightsSource", lambda: SimpleNamespace(fetch_file=weight_paths.get))

    model_path = shutil.copy(FIXTURES / "int8/model.safetensors", tmp_path)
    assert_expected_logits(steadfit.load_model(model_path), "int8")


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_model_metadata_round_trips_to_the_stored_json(name):
    expected = read_stored_metadata(name)
    actual = json.loads(read_model_metadata(FIXTURES / name / "model.safetensors").to_json())
    # The checksum is computed from the whole file, after the metadata is serialized.
    del actual["checksum"], expected["checksum"]
    # Version 4 replaced `quarters` with taps, and added `final_norm` to each tap.
    assert (expected.pop("format"), actual.pop("format")) == (3, 4)
    assert len(actual["architecture"].pop("network_taps")) == 8 * expected["architecture"].pop(
        "quarters"
    )
    for member in actual["architecture"]["parts"]:
        for tap in member["pools"]:
            assert tap.pop("final_norm") is False
    assert actual == expected


@pytest.mark.parametrize(
    "location",
    [
        (),
        ("architecture",),
        ("architecture", "parts", 0),
        ("architecture", "parts", 0, "pools", 0),
        ("normalization",),
        ("preprocessing",),
        ("preprocessing", "scale"),
    ],
    ids=str,
)
def test_model_metadata_rejects_unknown_keys(location):
    """If unknown keys were ignored, a field that lost its alias would load as its default."""
    record = read_stored_metadata("int8")
    add_unknown_key(record, location)
    with pytest.raises(ValueError, match="unknown_key"):
        ModelMetadata.from_json(json.dumps(record), FIXTURES)


def test_dataset_info_round_trips_to_the_stored_json(tmp_path):
    DatasetInfo.load(FIXTURES / "prepared").save(tmp_path)
    expected = json.loads((FIXTURES / "prepared/dataset.json").read_bytes())
    assert json.loads((tmp_path / "dataset.json").read_bytes()) == expected


def test_dataset_info_rejects_unknown_keys(tmp_path):
    record = json.loads((FIXTURES / "prepared/dataset.json").read_bytes())
    add_unknown_key(record, ())
    (tmp_path / "dataset.json").write_text(json.dumps(record))
    with pytest.raises(steadfit.SteadfitError) as error:
        DatasetInfo.load(tmp_path)
    assert "unknown_key" in str(error.value.__cause__)


def test_prepared_data_matches_its_manifest():
    directory = FIXTURES / "prepared"
    dataset = DatasetInfo.load(directory)
    assert (dataset.task, dataset.classes) == ("class", CLASSES)
    assert dataset.generated_splits == ("val", "test")
    assert dataset.preprocessing.shape == (16, 16, 3)
    with (directory / "manifest.csv").open(encoding="utf-8") as file:
        expected = {row["id"]: (row["split"], row["label"]) for row in csv.DictReader(file)}
    assert expected == {
        image_id: (split.name, CLASSES[label])
        for split in load_splits(directory, FIXTURES / "int8/features")
        for image_id, label in zip(load_image_ids(directory, split.name), split.labels, strict=True)
    }


def test_review_metadata_names_the_relabeled_and_train_only_images():
    metadata = ReviewMetadata.load(FIXTURES / "prepared")
    train_ids = load_image_ids(FIXTURES / "prepared", "train")
    assert {Path(train_ids[row]).parent.name for row in metadata.train_only_rows} == {"unsorted"}
    changes = metadata.label_changes["train"]
    assert [train_ids[row] for row in changes.rows] == ["cat/0-0.png"]
    assert (changes.original_targets.tolist(), changes.dropped_count) == ([CLASSES.index("cat")], 1)


def test_feature_metadata_round_trips_to_the_stored_bytes(tmp_path):
    directory = FIXTURES / "int8/features"
    backbone_key = EXPECTED["models"]["int8"]["backbone_key"]
    for name in ("train", "val", "test"):
        pairs = load_near_duplicates(directory, [Split.load(FIXTURES / "prepared", name)])
        shutil.copy(directory / f"{name}.npy", tmp_path)
        save_feature_metadata(tmp_path, FIXTURES / f"prepared/{name}.npy", backbone_key, pairs)
        assert (tmp_path / f"{name}.json").read_bytes() == (directory / f"{name}.json").read_bytes()


def test_feature_metadata_rejects_unknown_keys(tmp_path):
    record = json.loads((FIXTURES / "int8/features/train.json").read_bytes())
    add_unknown_key(record, ())
    (tmp_path / "train.json").write_text(json.dumps(record))
    with pytest.raises(steadfit.SteadfitError) as error:
        load_near_duplicates(tmp_path, [Split.load(FIXTURES / "prepared", "train")])
    assert "unknown_key" in str(error.value.__cause__)


def test_features_give_the_recorded_accuracy_and_ood_scores():
    expected = EXPECTED["models"]["int8"]
    *_, test = load_splits(FIXTURES / "prepared", FIXTURES / "int8/features")
    model = FrozenModel(FIXTURES / "int8/model.safetensors")
    outputs = model.predict_split(test, FIXTURES / "int8/features")
    accuracy = (outputs.logits.argmax(1) == test.labels).mean()
    assert accuracy == pytest.approx(expected["accuracy"]["test"], abs=1e-6)

    detector = load_ood_detector(FIXTURES / "int8/familiarity.safetensors")
    scores = detector.compute_ood_scores(outputs.feature_set.features)
    np.testing.assert_allclose(scores, expected["test_ood_scores"], rtol=1e-4)
    assert detector.threshold == expected["ood_threshold"]


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_outcomes_give_the_recorded_accuracy(name):
    outcomes = RunPredictions.from_json((FIXTURES / name / "outcomes.json").read_bytes(), name)
    assert outcomes.selection_split == ("val" if name == "convnet" else "crossval")
    for split in (outcomes.selection_split, "test"):
        score = compare_run_groups(("a", "b"), [outcomes], [outcomes], split).a.score
        assert score == pytest.approx(EXPECTED["models"][name]["accuracy"][split], abs=1e-6)


@pytest.mark.parametrize(
    "relative_path",
    [
        *(f"{name}/outcomes.json" for name in EXPECTED["models"]),
        "int8/outcomes-without-splits.json",
    ],
)
def test_outcomes_round_trip_to_the_stored_json(tmp_path, relative_path):
    content = (FIXTURES / relative_path).read_bytes()
    RunPredictions.from_json(content, relative_path).save(tmp_path / "outcomes.json")
    assert json.loads((tmp_path / "outcomes.json").read_bytes()) == json.loads(content)


def test_outcomes_without_splits_keep_their_ranking_score():
    content = (FIXTURES / "int8/outcomes-without-splits.json").read_bytes()
    outcomes = RunPredictions.from_json(content, "int8")
    assert outcomes.splits is None
    expected = EXPECTED["models"]["int8"]["accuracy"]["crossval"]
    assert list(outcomes.selection_metrics.values()) == pytest.approx([expected], abs=1e-6)


def test_annotation_events_keep_their_ids_and_serialized_bytes():
    """An undo references the hash of a line, so another serialization would cancel every undo."""
    events = decisions.parse_events(ANNOTATION_LOG.read_bytes(), ANNOTATION_LOG)
    assert [event.id for event in events] == EXPECTED["event_ids"]
    assert decisions.serialize_events(events) == ANNOTATION_LOG.read_bytes()


def test_annotation_log_applies_its_rename_and_its_undos():
    events = decisions.parse_events(ANNOTATION_LOG.read_bytes(), ANNOTATION_LOG)
    state = decisions.Decisions.from_events(events, "class")
    assert [event.sequence_number for event in state.events] == [1, 4]
    assert state.apply_renames(("fox",)) == ("renard é",)
    labels = [annotation.label for annotation in state.resolved_annotations.values()]
    assert labels == [("dog",), None, ("cat",), ("cat",), ("cat",)]


def test_annotation_database_contains_every_event(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".git/steadfit").mkdir()
    shutil.copy(FIXTURES / "decisions.sqlite", tmp_path / ".git/steadfit")
    store = DecisionStore(tmp_path)
    store.load()
    assert decisions.serialize_events(store.events.values()) == ANNOTATION_LOG.read_bytes()


def test_steadfit_lock_keeps_its_version_and_file_hashes():
    record = json.loads((FIXTURES / "steadfit.lock").read_bytes())
    release = ReleaseManifest.load(FIXTURES / "steadfit.lock")
    assert asdict(release) == {"version": "0.3.0", "files": record["files"]}
