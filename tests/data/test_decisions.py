"""How extract applies the decisions from `steadfit review` to a source."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfit.core.params import DataParams
from steadfit.data.decisions import scan_source_images
from steadfit.data.decoding import ImageDecoder
from steadfit.data.extraction import extract_dataset
from steadfit.data.labels import resolve_task_name
from steadfit.data.sources import open_source
from steadfit.data.validation.trainability import validate_for_review
from steadfit.evaluation import tables
from steadfit.evaluation.results import EvaluationResults
from steadfit.evaluation.warnings import collect_warnings
from steadfit.formats.dataset import SPLITS, Split, load_image_ids
from steadfit.formats.decisions import (
    AnnotationEvent,
    Decisions,
    ImageAnnotation,
    parse_events,
    serialize_events,
)
from steadfit.review.image_set import EditConflictError, ImageSet, LabelEdit
from steadfit.review.tables import export_labels, read_label_edits
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import make_band_image, save_image, write_class_directories

LOG_PATH = Path("decisions")  # used only in error messages

ANNOTATIONS = st.builds(
    ImageAnnotation,
    image=st.sampled_from(["01", "02", "03"]),  # st.builds takes the fields by their stored keys
    label=st.none() | st.tuples(st.sampled_from("abc")),
    drawn=st.booleans(),
)
EVENT_PAYLOADS = st.one_of(
    st.fixed_dictionaries({"annotations": st.tuples(ANNOTATIONS)}),
    st.fixed_dictionaries({"rename": st.tuples(st.sampled_from("abc"), st.text(min_size=1))}),
)


class InMemoryStore:
    """A fake `DecisionStore` that writes nothing to disk."""

    def __init__(self):
        self.events = {}

    def record_event(self, create_event):
        event = create_event(len(self.events) + 1)
        self.events[event.json_line] = event
        return event


class ReviewHarness:
    """Records decisions on a source, and runs extract with them."""

    def __init__(self, source, output_directory, **params):
        self.params = DataParams(source=source, **params)
        self.output_directory = output_directory
        self.store = InMemoryStore()

    def load_image_set(self):
        with open_source(self.params, validate_for_review) as manifest:
            images, _ = scan_source_images(manifest, self.params, ImageDecoder(1))
        return ImageSet(images, resolve_task_name(self.params), (), self.store)

    def record_labels(self, label_by_id, is_random_sample=False):
        """Record one event. A label of None drops the image."""
        image_set = self.load_image_set()
        rows = {entry.sample.id: row for row, entry in enumerate(image_set.entries)}
        edits = [
            LabelEdit(rows[sample_id], label, is_random_sample)
            for sample_id, label in label_by_id.items()
        ]
        return image_set.record_decisions(edits)

    def run_extract(self):
        """Run extract, and return each image's label by id."""
        events = parse_events(serialize_events(self.store.events.values()), LOG_PATH)
        decisions = Decisions.from_events(events, resolve_task_name(self.params))
        with open_source(self.params, validate_for_review) as manifest:
            self.result = extract_dataset(
                manifest, self.params, self.output_directory, ImageDecoder(1), decisions
            )
        self.splits = [Split.load(self.output_directory, name) for name in SPLITS]
        self.ids = {name: load_image_ids(self.output_directory, name) for name in SPLITS}
        format_target = self.result.label_reader.postprocessor.format_target
        return {
            sample_id: format_target(target)
            for split in self.splits
            for sample_id, target in zip(self.ids[split.name], split.labels, strict=True)
        }

    def evaluate_predictions(self, misclassified_ids):
        """Evaluate a two-class model that is wrong on exactly `misclassified_ids`."""
        logits = {}
        for split in self.splits:
            error_mask = np.isin(self.ids[split.name], misclassified_ids)
            logits[split.name] = 5 * np.eye(2, dtype=np.float32)[(split.labels + error_mask) % 2]
        logits["crossval"] = np.concatenate([logits["train"], logits["val"]])
        return EvaluationResults.from_logits(self.output_directory, self.splits, logits)


@pytest.fixture
def labeled_source(tmp_path):
    return write_class_directories(tmp_path / "pets", images_per_class=20)


@pytest.fixture
def unlabeled_source(tmp_path):
    """A directory of 90 unlabeled images. Each file name starts with its true class index."""
    for index in range(90):
        pixels = make_band_image(index % 3, index, size=48, channels=3)
        save_image(tmp_path / f"photos/{index % 3}-{index}.png", pixels)
    return tmp_path / "photos"


@pytest.fixture
def review(labeled_source, tmp_path):
    return ReviewHarness(labeled_source, tmp_path / "out")


def test_decisions_survive_file_renames_and_are_counted(review, labeled_source):
    save_image(labeled_source / "unsorted/new.png", make_band_image(1, 50))
    expected = review.run_extract()
    review.record_labels({"cat/0-0.png": ["dog"], "cat/0-1.png": None, "cat/0-2.png": ["cat"]})
    review.record_labels({"unsorted/new.png": ["dog"]})
    (labeled_source / "cat/0-0.png").rename(labeled_source / "cat/other name.png")
    del expected["cat/0-0.png"], expected["cat/0-1.png"]
    expected |= {"cat/other name.png": "dog", "unsorted/new.png": "dog"}
    assert review.run_extract() == expected
    expected_note = "Applied 4 decisions: 1 labeled, 1 relabeled, 1 confirmed, 1 dropped."
    assert expected_note in review.result.format_summary()


def test_changed_source_label_supersedes_decision_and_is_reported(review, labeled_source):
    review.record_labels({"cat/0-0.png": ["dog"], "cat/0-1.png": ["dog"], "cat/0-2.png": None})
    (labeled_source / "fox").mkdir()
    expected = {"fox/0-0.png": "fox", "dog/0-1.png": "dog", "fox/0-2.png": "fox"}
    for path in expected:
        (labeled_source / "cat" / Path(path).name).rename(labeled_source / path)
    label_by_id = review.run_extract()
    assert {sample_id: label_by_id[sample_id] for sample_id in expected} == expected
    summary = review.result.format_summary()
    assert "For 2 images (fox/0-0.png, fox/0-2.png), the source's label" in summary

    review.record_labels({"fox/0-0.png": ["dog"]})
    assert review.run_extract()["fox/0-0.png"] == "dog"


def test_rename_and_merge_apply_to_source_labels_and_earlier_decisions(review):
    review.record_labels({"cat/0-0.png": ["fox"], "cat/0-1.png": ["dog"]})
    review.load_image_set().rename_label("dog", "hound")
    merge_event = review.load_image_set().rename_label("fox", "hound")
    label_by_id = review.run_extract()
    renamed_ids = "cat/0-0.png", "cat/0-1.png", "dog/1-0.png"
    assert {label_by_id[sample_id] for sample_id in renamed_ids} == {"hound"}
    review.load_image_set().undo_event(merge_event.id)
    assert review.run_extract()["cat/0-0.png"] == "fox"


def test_exact_duplicate_can_be_dropped_from_one_split_only(tmp_path):
    write_class_directories(tmp_path / "set/train")
    write_class_directories(tmp_path / "set/test", first_seed=9)
    review = ReviewHarness(tmp_path / "set", tmp_path / "out")
    review.record_labels({"train/cat/0-9.png": None})
    review.record_labels({"test/cat/0-9.png": ["cat"]})
    label_by_id = review.run_extract()
    assert "train/cat/0-9.png" not in label_by_id and "test/cat/0-9.png" in label_by_id


@pytest.mark.parametrize(
    ("task", "cells", "label", "expected"),
    [
        (
            "tags",
            ["red big", "red", "big", "big red"],
            ["very big", "red"],
            ("big;red", "red;very big"),
        ),
        ("number", ["1,5", "2,25", "3", "4"], ["1.125"], ("1.5", "1.125")),
    ],
)
def test_decisions_combine_with_table_labels_in_another_format(
    tmp_path, task, cells, label, expected
):
    for index in range(13):
        save_image(tmp_path / f"set/{index}.png", make_band_image(0, index))
    rows = "".join(f'{index}.png,"{cells[index % 4]}"\n' for index in range(12))
    (tmp_path / "set/labels.csv").write_text(f"file,label\n{rows}")
    review = ReviewHarness(tmp_path / "set", tmp_path / "out", task=task)
    review.record_labels({"12.png": label})
    label_by_id = review.run_extract()
    assert (label_by_id["0.png"], label_by_id["12.png"]) == expected


def test_estimate_uses_only_the_random_holdout(unlabeled_source, tmp_path):
    review = ReviewHarness(unlabeled_source, tmp_path / "out", test_fraction=0)
    image_set = review.load_image_set()
    ids = [entry.sample.id for entry in image_set.entries]
    holdout_ids = {sample_id for row, sample_id in enumerate(ids) if image_set.is_holdout(row)}
    label_by_id = {sample_id: ["a" if sample_id[0] == "0" else "b"] for sample_id in ids}
    review.record_labels(label_by_id, is_random_sample=True)
    review.run_extract()
    assert 10 < len(holdout_ids) < 40 and set(review.ids["val"]) < holdout_ids

    results = review.evaluate_predictions(misclassified_ids=sorted(set(ids) - holdout_ids))
    assert set(results.primary_result.ids) == holdout_ids
    assert results.primary_result.scores.accuracy == 1
    expected_warning = f"{90 - len(holdout_ids)} labeled images were not sampled at random"
    assert expected_warning in " ".join(collect_warnings(results))


def test_no_estimate_without_randomly_sampled_labels(unlabeled_source, tmp_path):
    review = ReviewHarness(unlabeled_source, tmp_path / "out")
    names = [path.name for path in unlabeled_source.iterdir()]
    review.record_labels({name: ["a" if name[0] == "0" else "b"] for name in names})
    review.run_extract()
    results = review.evaluate_predictions(misclassified_ids=[])
    assert "says nothing about new ones" in " ".join(collect_warnings(results))


def test_score_is_also_reported_on_original_labels(review):
    review.params = review.params.model_copy(update={"test_fraction": 0.3})
    review.run_extract()
    relabeled_id, dropped_id, misclassified_id, *other_ids = review.ids["test"]
    new_class = "dog" if relabeled_id.startswith("cat") else "cat"
    review.record_labels(
        {relabeled_id: [new_class], dropped_id: None, review.ids["train"][0]: None}
    )
    review.run_extract()
    assert set(review.ids["test"]) == {relabeled_id, misclassified_id, *other_ids}

    results = review.evaluate_predictions(misclassified_ids=[misclassified_id])
    results = replace(results, dataset=replace(results.dataset, generated_splits=("val",)))
    scores = tables.collect_metrics(results)["test"]
    image_count = len(other_ids) + 3
    assert scores["accuracy"] == pytest.approx((image_count - 2) / (image_count - 1), abs=1e-6)
    original_accuracy = (image_count - 3) / image_count
    assert scores["accuracy_as_first_labelled"] == pytest.approx(original_accuracy, abs=1e-6)
    assert "you relabeled 1 and dropped 1" in " ".join(collect_warnings(results))


@pytest.mark.parametrize("name", ["", " ", "Cat", "a\nb", "unlabelled", "x" * 201, "['a']"])
def test_invalid_class_name_is_rejected_before_recording(review, name):
    with pytest.raises(SteadfitError):
        review.record_labels({"cat/0-0.png": ["dog"], "cat/0-1.png": [name]})
    assert not review.store.events


def test_stale_edit_raises_conflict(review):
    image_set = review.load_image_set()
    image_set.record_decisions([LabelEdit(0, ["dog"], expected_event_number=0)])
    with pytest.raises(EditConflictError):
        image_set.record_decisions([LabelEdit(0, None, expected_event_number=0)])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,label\ncat/0-0.png,dog\nnone.png,dog\n", "line 3: the source has no image"),
        ("id,label\ncat/0-0.png,dog\ncat/0-0.png,fox\n", "lines 2 and 3 differ"),
        ("id,drop\ncat/0-0.png,perhaps\n", "must be true or false"),
        ("id,suggestion\ncat/0-0.png,dog\n", "needs a header"),
        ("id,label\ncat/0-0.png,dog,fox\n", "more cells than the header"),
    ],
)
def test_invalid_label_table_is_rejected(review, tmp_path, table, message):
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(SteadfitError, match=message):
        read_label_edits(tmp_path / "table.csv", review.load_image_set(), review.params)


def test_only_a_prefix_of_the_holdout_order_counts_as_random_sample(unlabeled_source, tmp_path):
    review = ReviewHarness(unlabeled_source, tmp_path / "out")
    image_set = review.load_image_set()
    holdout_rows = [row for row in image_set.list_unlabeled_rows() if image_set.is_holdout(row)]
    labeled_rows = [*holdout_rows[:4], holdout_rows[9]]
    lines = "".join(f"{image_set.entries[row].sample.id};a\r\n" for row in labeled_rows)
    (tmp_path / "table.csv").write_text(f"My labels\r\n\r\nID;Label\r\n{lines}", "utf-8-sig")
    edits = read_label_edits(tmp_path / "table.csv", image_set, review.params)
    assert [edit.is_random_sample for edit in edits] == [True] * 4 + [False]


def test_exported_labels_round_trip_through_extract(review, labeled_source, tmp_path):
    review.record_labels({"cat/0-0.png": ["=1+1"], "cat/0-1.png": ['a, "b"'], "dog/1-0.png": None})
    source_copy = shutil.copytree(labeled_source, tmp_path / "copy")
    export_labels(source_copy / "labels.csv", review.load_image_set())
    assert "'=1+1" in (source_copy / "labels.csv").read_text()
    table_review = ReviewHarness(source_copy, tmp_path / "other", table="labels.csv")
    assert table_review.run_extract() == review.run_extract()


@given(st.lists(EVENT_PAYLOADS, min_size=1, max_size=8), st.randoms())
def test_undone_event_has_no_effect_in_any_event_order(payloads, rng):
    events = [
        AnnotationEvent(sequence_number=index, task="class", **payload)
        for index, payload in enumerate(payloads)
    ]
    undone_event = rng.choice(events)
    undo_event = AnnotationEvent(sequence_number=99, task="class", undone_event_id=undone_event.id)
    shuffled_events = [*events, undo_event]
    rng.shuffle(shuffled_events)
    parsed_events = parse_events(serialize_events(shuffled_events), LOG_PATH)
    expected = Decisions.from_events([event for event in events if event != undone_event], "class")
    assert Decisions.from_events(parsed_events, "class") == expected
    assert Decisions.from_events(parsed_events, "tags") == Decisions()


def test_format_version_1_round_trips_and_version_2_is_rejected():
    content = (
        b'{"format": 1}\n'
        b'{"number":1,"task":"class","marks":[{"image":"00ff","label":["oak"],"drawn":true}]}\n'
        b'{"number":2,"task":"class","rename":["oak","elm"]}\n'
    )
    events = parse_events(content, LOG_PATH)
    annotation = Decisions.from_events(events, "class").resolved_annotations[255]
    assert (annotation.label, annotation.is_random_sample) == (("elm",), True)
    assert serialize_events(events) == content
    with pytest.raises(SteadfitError, match="format version 2"):
        parse_events(content.replace(b": 1", b": 2"), LOG_PATH)
