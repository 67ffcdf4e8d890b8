"""Parsing of multilabel and regression labels."""

import numpy as np
import pytest

from steadfit.core.params import DataParams
from steadfit.data.labels.multilabel import MultilabelLabelReader
from steadfit.data.splits import generate_splits
from steadfit.runtime.errors import SteadfitError


def write_regression_table(source, *cells):
    """Write 12 images and a table whose values start with `cells`."""
    rows = zip(source.write_images("{}.png", 12), [*cells, *range(12)], strict=False)
    source.write_lines("t.csv", "file;mass", *(f"{image};{cell}" for image, cell in rows))


@pytest.mark.parametrize("seed", range(5))
def test_rare_tag_is_in_every_split(seed):
    targets = np.zeros((200, 4), bool)
    targets[:150, 0] = targets[:3, 1] = targets[2:5, 2] = targets[100:, 3] = True
    memberships = MultilabelLabelReader(tuple("abcd")).compute_stratum_memberships(targets)
    params = DataParams(split_seed=seed, test_fraction=0.1)
    splits = np.array(generate_splits([None] * 200, range(200), memberships, params))
    assert all(targets[splits == split].any(0).all() for split in ("train", "val", "test"))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("tags", ["dry;red leaf", "red leaf", "", "dry"]),
        ("tags", ['"dry, red leaf"', "red leaf", "", "dry"]),
        ("tags", ["red leaf | dry", "red leaf", "", "dry|"]),
        ("tags", ["\"['dry', 'red leaf']\"", "['red leaf']", "[]", "['dry']"]),
        ("red leaf,dry", ["1,1", "1,0", "0,0", "0,1"]),
        ("red leaf,dry", ["TRUE,yes", "1.0,", ",", "FALSE,1"]),
    ],
)
def test_all_tag_formats_parse_to_the_same_tags(source, header, cells):
    rows = zip(source.write_images("{}.png", 16), cells * 4, strict=True)
    source.write_lines("t.csv", f"file,{header}", *map(",".join, rows))
    try:
        dataset = source.run_extract(task="tags")
    except SteadfitError as error:  # with several columns, each alone could also be the label
        dataset = next(iter(source.apply_suggested_overrides(str(error), task="tags").values()))
    labels = [dataset.label_by_id[f"{index}.png"] for index in range(4)]
    assert labels == ["dry;red leaf", "red leaf", "", "dry"]


def test_spaces_separate_tags_only_if_words_recur():
    reader = MultilabelLabelReader.from_labels({("a b",): "", ("b c",): "", ("c",): ""})
    assert reader.classes == ("a", "b", "c")
    reader = MultilabelLabelReader.from_labels({("red cell",): "", ("white cell",): "", (): ""})
    assert reader.classes[0] == "red cell"


def test_constant_tags_are_rejected(source):
    images = source.write_images("{}.png", 12)
    source.write_label_table("t.csv", "file,tags", images, "{image},oak;elm")
    source.assert_extract_fails("Every training image has the same tags", task="tags")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "-0,25", "1,250"], ["1.5", "-0.25", "1.25"]),
        (["1.250", "2e-9", "1234567.89"], ["1.25", "2e-09", "1234567.89"]),
        (["2,743.5", "1.000.000,5", "-2\xa0743"], ["2743.5", "1000000.5", "-2743"]),
    ],
)
def test_decimal_and_thousands_separators_are_parsed(source, cells, expected):
    write_regression_table(source, *cells, "9e5", "8e5", "7e5")
    label_by_id = source.run_extract(task="number").label_by_id
    assert [label_by_id[f"{index}.png"] for index in range(3)] == expected


@pytest.mark.parametrize("cell", ["inf", "NaN", "3 kg", "1e999", "1,250", "1,25.5"])
def test_invalid_number_is_reported_with_line_number(source, cell):
    write_regression_table(source, "2", cell)
    source.assert_extract_fails("t.csv, line 3", task="number")


def test_constant_train_target_is_rejected(source):
    train_rows = [f"{image},2" for image in source.write_images("train/{}.png", 8)]
    test_images = source.write_images("test/{}.png", 4)
    test_rows = [f"{image},{index}" for index, image in enumerate(test_images)]
    source.write_lines("t.csv", "file,mass", *train_rows, *test_rows)
    source.assert_extract_fails("Every training image has the value 2", task="number")


@pytest.mark.parametrize(
    ("values", "are_classes"),
    [(range(30), True), (range(1, 31), True), (range(18, 48), False), (range(0, 60, 2), False)],
)
def test_task_detection_for_integers_ignores_column_name(source, values, are_classes):
    rows = list(map("{},{}".format, source.write_images("im{}.png", 90), [*values] * 3))
    for column in ("age", "label"):
        source.write_lines("t.csv", f"file,{column}", *rows)
        if are_classes:
            assert len(source.run_extract().classes) == 30
        else:
            fixes = source.assert_extract_fails("look like numbers")
            assert list(fixes)[:1] == ["-S data.task=number"]
