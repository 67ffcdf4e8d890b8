"""A manifest's unlabeled samples, class names for label codes, and provenance."""

import shutil

import numpy as np
import pytest

from steadfit.data.manifest import SplitProvenance
from tests.support.builders import make_labeled_arrays, write_class_directories
from tests.support.sources import (
    get_split_ids,
    join_tags,
    make_alternating_labels,
    make_alternating_tags,
)


@pytest.mark.parametrize(
    "name",
    [
        *("unlabelled", "Unlabeled", "no_label", "NoLabel", "not labeled", "_unsorted"),
        *("unlabled", "to-label", "unlabeled_images", "Unannotated", "UNSORTED 2"),
    ],
)
def test_unlabeled_marker_is_not_a_class(source, name):
    images = source.write_class_images("CLASS/{}.png")
    unlabeled_images = source.write_images(f"{name}/{{}}.png", 4)
    assert [sample.id for sample in source.read_manifest().unlabeled_samples] == unlabeled_images
    dataset = source.run_extract()
    assert dataset.label_by_id == {image: image[:3] for image in images}
    assert dataset.result.unlabeled_count == 4
    assert "4 images with no label" in dataset.result.format_summary()
    assert name not in (dataset.directory / "manifest.csv").read_text()

    rows = (f"{image},{image.partition('/')[0]}" for image in images + unlabeled_images)
    source.write_lines("t.csv", *rows)
    assert source.run_extract().label_by_id == dataset.label_by_id


@pytest.mark.parametrize("name", ["unknown", "other", "none", "no_mask", "unripe", "nolan", "lab"])
def test_names_similar_to_unlabeled_markers_are_classes(source, name):
    source.write_class_images("CLASS/{}.png", class_names=("oak", name))
    assert name in source.run_extract().classes


def test_extract_and_score_report_unlabeled_count(project):
    write_class_directories(
        project.root / "data/photos", ["unsorted"], images_per_class=3, first_seed=900
    )
    project.run_stage("extract")
    assert project.read_json("metrics/extract.json")["images"]["unlabelled"] == 3
    assert "3 images with no label" in project.run_command("steadfit", "score", "data/photos")


def test_classes_are_detected_in_a_sibling_of_the_unlabeled_directory(source):
    source.write_class_images("labelled/CLASS/{}.png")
    source.write_images("unlabelled/monday/{}.png")
    assert source.run_extract().classes == ("elm", "oak")


@pytest.mark.parametrize(("cells", "task"), [(["oak", "elm"], "auto"), (["1.5", "2"], "number")])
def test_empty_cell_means_unlabeled(source, cells, task):
    images = source.write_images("{}.png", 14)
    source.write_csv("t.csv", ["file", "label"], *zip(images, [*cells * 6, "", ""], strict=True))
    dataset = source.run_extract(task=task)
    assert (set(dataset.label_by_id), dataset.result.unlabeled_count) == (set(images[:12]), 2)


def test_empty_tag_set_differs_from_unlabeled(source):
    images = source.write_images("{}.png", 12)
    cells = ["oak;elm", "oak", "elm"] * 3 + ["", "unlabelled"]
    source.write_csv("t.csv", ["file", "label"], *zip(images, cells, strict=False))
    label_by_id = {sample.id: sample.label for sample in source.read_manifest(task="tags").samples}
    assert [label_by_id[image] for image in images[9:]] == [(), None, None]


def test_unlabeled_indicator_column_is_not_a_class(source):
    images = source.write_images("{}.png", 12)
    rows = ([image, *np.eye(3, dtype=int)[index % 3]] for index, image in enumerate(images))
    source.write_csv("_classes.csv", ["filename", "oak", "elm", "Unlabeled"], *rows)
    labeled_images = [image for index, image in enumerate(images) if index % 3 < 2]
    assert source.run_extract().label_by_id == make_alternating_labels(labeled_images)


def test_pixel_table_row_can_be_unlabeled(source):
    images, labels = make_labeled_arrays(13, size=4)
    rows = (
        [*image.ravel(), label] for image, label in zip(images, [*labels[:12], ""], strict=True)
    )
    source.write_csv("t.csv", [*(f"p{index}" for index in range(16)), "label"], *rows)
    assert [sample.id for sample in source.read_manifest().unlabeled_samples] == ["t.csv/12"]


def test_pixel_table_supports_split_and_group_columns(source):
    images, labels = make_labeled_arrays(18, size=4)
    splits = ["Training"] * 9 + ["UNASSIGNED"] * 3 + ["PublicTest"] * 6
    rows = ([labels[row], splits[row], f"p{row // 2}", *images[row].ravel()] for row in range(18))
    source.write_csv("t.csv", ["Faces"], ["mood", "Usage", "who", *range(16)], *rows)
    manifest = source.read_manifest(label_column="mood", group="who")
    assert [(sample.label, sample.split, sample.group) for sample in manifest.samples[11:13]] == [
        (("2",), "train", "p5"),
        (("0",), "test", "p6"),
    ]
    assert np.array_equal(manifest.samples[0].image, images[0])


def test_manifest_records_provenance_and_omissions(source):
    images = source.write_images("img/{}.png", 12)
    rows = (
        [index, image, label, "test" if index > 7 else "train", f"p{index // 2}", 40 + index]
        for index, (image, label) in enumerate(make_alternating_labels(images).items())
    )
    source.write_csv("t.csv", ["", "file", "label", "split", "patient", "age"], *rows)
    source.write_lines("README.md", "Trees")
    manifest = source.read_manifest(exclude="img/0.png")
    assert manifest.label_provenance.files == ("t.csv",)
    assert manifest.label_provenance.columns == ("label",)
    assert manifest.split_provenance == (SplitProvenance(file="t.csv", column="split"),)
    assert manifest.unused_columns == ("patient", "age")
    assert manifest.omissions.unread_files == ("README.md",)
    assert manifest.omissions.excluded_files == ("img/0.png",)


def test_exclude_matches_sample_ids_and_full_paths_under_a_common_prefix(source):
    source.write_class_images("set/photos/CLASS/[{}].png")
    source.write_images("set/logo{}.png", 1)
    assert "logo0.png" in [sample.id for sample in source.read_manifest().samples]
    all_ids = set(source.run_extract(exclude="logo0.png").label_by_id)
    dataset = source.run_extract(exclude=["oak/[1].png", "logo0.png"])
    assert set(dataset.label_by_id) == all_ids - {"oak/[1].png"}
    dataset = source.run_extract(exclude=["set/logo0.png", "set/photos/oak/*1*"])
    assert len(dataset.label_by_id) == 11


@pytest.mark.parametrize(
    ("codes", "class_names"),
    [
        (("0", "1"), ["oak", "elm"]),
        (("0.0", "1.0"), ["oak", "elm", "unused"]),
        (("4", "17"), {4: "oak", 17: "elm"}),
        (("Q", "U"), {"Q": "oak", "U": "elm"}),
    ],
)
def test_class_names_replace_class_codes(source, codes, class_names):
    images = source.write_images("im{}.png", 12)
    source.write_csv("t.csv", ["file", "label"], *zip(images, codes * 6, strict=True))
    dataset = source.run_extract(class_names=class_names)
    assert dataset.classes == ("oak", "elm")
    assert dataset.label_by_id == make_alternating_labels(images)


def test_class_names_replace_tag_codes(source):
    tags_by_image = make_alternating_tags(source.write_images("im{}.png", 20))
    class_names = ["elm", "oak", "red ash"]
    rows = (
        [image, " ".join(str(class_names.index(tag)) for tag in tags)]
        for image, tags in tags_by_image.items()
    )
    source.write_csv("t.csv", ["file", "label"], *rows)
    dataset = source.run_extract(class_names=class_names, task="tags")
    assert dataset.label_by_id == join_tags(tags_by_image)
    fixed_datasets = source.assert_extract_fails("look like tags", class_names=class_names)
    assert next(iter(fixed_datasets.values())).classes == tuple(class_names)


def test_incomplete_or_unused_class_names_are_rejected(source):
    source.write_class_images("CLASS/{}.png", class_names=("0", "1", "2"))
    source.assert_extract_fails("data.class_names has no entry for 2", class_names=["oak", "elm"])
    source.assert_extract_fails(
        "data.class_names does nothing", class_names=["a", "b", "c"], task="number"
    )


@pytest.mark.parametrize(
    ("archive_format", "name"), [("zip", "a.tm"), ("gztar", "a"), ("tar", "a.zip")]
)
def test_archive_format_is_detected_from_content(source, archive_format, name):
    source.write_class_images("CLASS/{}.png")
    archive = shutil.make_archive(source.base_directory / "archive", archive_format, source.root)
    shutil.move(archive, source.base_directory / name)
    dataset = source.run_extract(source=source.base_directory / name)
    assert dataset.get_fingerprint() == source.run_extract().get_fingerprint()


def test_class_can_have_the_name_of_a_split_directory(source):
    images = source.write_images("train/{}.png", 8) + source.write_images("test/{}.png", 4)
    source.write_csv("t.csv", *zip(images, ["test", "exam"] * 6, strict=True))
    assert get_split_ids(source.run_extract(label_column=2), "test") == set(images[8:])
