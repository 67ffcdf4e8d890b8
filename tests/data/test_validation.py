"""Validation rejects sources that would train a wrong model, and accepts similar valid ones."""

import json
import shutil

import numpy as np
import pytest

from steadfit.data.sources import LABEL_TABLE_HINT
from tests.support.builders import make_labeled_arrays
from tests.support.sources import (
    get_split_ids,
    join_tags,
    make_alternating_labels,
    make_alternating_tags,
)

DICOM_BYTES = bytes(128) + b"DICM" + bytes(20)


def write_labeled_images(source, labels):
    """Write one image per label and a label table. Return the image paths."""
    images = source.write_images("im{}.png", len(labels))
    source.write_csv("t.csv", ["file", "label"], *zip(images, labels, strict=True))
    return images


def write_pixel_table(source, name, image_count):
    images, labels = make_labeled_arrays(image_count, size=4)
    rows = [[label, *image.ravel()] for image, label in zip(images, labels, strict=True)]
    source.write_csv(name, ["label", *(f"p{index}" for index in range(16))], *rows)


@pytest.mark.parametrize(
    ("values", "sentinel", "task"),
    [
        ([0, 1], -1, "auto"),
        ([1, 2, 3], 99, "auto"),
        ([0, 1], "NaN", "auto"),
        (["oak", "elm"], -1, "auto"),
        ([1, 2, 3, 4, 5], 99999, "number"),
        ([1, 2, 3, 4, 5], 4321, "number"),
        ([-3.5, 0, 12, 30], -999, "number"),
        ([150, 800, 5000], -999.0, "number"),
        ([18, 35, 90], 999, "number"),
        ([18, 35, 90], -1, "number"),
        ([1_700_000_000, 1_700_000_400, 1_700_000_900], 0, "number"),
    ],
)
def test_sentinel_value_is_reported_with_line_number(source, values, sentinel, task):
    sentinel_image, *other_images = write_labeled_images(source, [sentinel, *values * 5])
    message = f"t.csv, line 2: {sentinel_image} has {sentinel}"
    [dataset] = source.assert_extract_fails(message, task=task).values()
    assert set(dataset.label_by_id) == set(other_images)


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([-1, 1], "auto"),
        ([-1, 0, 1], "class"),
        ([-2, -1, 0, 1], "number"),
        ([12, 40, 71, 99], "number"),
        ([0, 0.001, 5, 6], "number"),
        (np.random.default_rng(0).lognormal(0, 2, 20).round(4).tolist(), "number"),
    ],
)
def test_wide_value_range_is_not_reported_as_sentinel(source, values, task):
    images = write_labeled_images(source, values * 4)
    assert set(source.run_extract(task=task).label_by_id) == set(images)


def test_minus_one_in_indicator_columns_is_a_sentinel_only_if_zero_occurs(source):
    images = source.write_images("im{}.png", 12)
    rows = [[image, *pair] for image, pair in zip(images, [(1, -1), (1, 1)] * 6, strict=True)]
    source.write_csv("t.csv", ["file", "a", "b"], *rows)
    assert source.run_extract(label_column=["a", "b"], task="tags").label_by_id["im0.png"] == "a"
    source.write_csv("t.csv", ["file", "a", "b"], *rows[:-1], [images[-1], 0, 1])
    source.assert_extract_fails("line 2: b is -1", label_column=["a", "b"], task="tags")


def test_duplicates_across_class_directories_suggest_tags(source):
    tags_by_image = make_alternating_tags(source.write_images("all/{}.png", 20))
    for image, tags in tags_by_image.items():
        for tag in tags:
            source.copy_file(image, f"{tag}/{image[4:]}")
    fixed_datasets = source.assert_extract_fails("several class directories", exclude="all")
    label_by_id = fixed_datasets["-S data.task=tags"].label_by_id
    actual = {f"all/{sample_id.split('/')[1]}": label for sample_id, label in label_by_id.items()}
    assert actual == join_tags(tags_by_image)


def test_single_cross_class_duplicate_is_accepted(source):
    source.write_class_images("CLASS/{}.png")
    source.copy_file("oak/0.png", "elm/copy.png")
    assert len(source.run_extract().label_by_id) == 13


@pytest.mark.parametrize(
    "layout", ["STYLE/CLASS", "set/STYLE/images/CLASS", "train/STYLE/CLASS", "STYLE/STYLE-2/CLASS"]
)
def test_shared_subdirectory_names_are_ambiguous(source, layout):
    for style in ("photo", "sketch", "paint"):
        source.write_class_images(layout.replace("STYLE", style) + "/{}.png", 3)
    fixed_datasets = source.assert_extract_fails("Which level").values()
    suggested_classes = {dataset.classes for dataset in fixed_datasets}
    assert {("elm", "oak"), ("paint", "photo", "sketch")} <= suggested_classes


def test_classes_can_have_distinct_subdirectories(source):
    for subdirectory in ("CLASS1", "CLASS2", "misc"):
        source.write_class_images(f"CLASS/{subdirectory}/{{}}.png", 3)
    assert source.run_extract().classes == ("elm", "oak")


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".dcm", DICOM_BYTES, "DICOM files are not supported, and ash/"),
        ("", DICOM_BYTES, "DICOM files are not supported, and ash/"),
        (".CR2", b"II*\0", "camera raw files are not supported, and ash/"),
        (".pdf", b"%PDF", r"Is ash/ a class\? It contains no images, only .pdf"),
        (".mp4", b"film", r"Is ash/ a class\? It contains no images, only .mp4"),
    ],
)
def test_class_in_unsupported_format_is_reported(source, suffix, content, message):
    images = source.write_class_images("CLASS/{}.png")
    (source.root / "ash").mkdir()
    for index in range(4):
        (source.root / f"ash/{index}{suffix}").write_bytes(content)
    [dataset] = source.assert_extract_fails(message).values()
    assert set(dataset.label_by_id) == set(images)


def test_unextracted_class_zip_is_reported(source):
    images = source.write_class_images("CLASS/CLASS{}.png", class_names=("oak", "elm", "ash"))
    shutil.make_archive(source.root / "ash", "zip", source.root / "ash")
    assert set(source.run_extract().label_by_id) == set(images)
    shutil.rmtree(source.root / "ash")
    source.assert_extract_fails("Is ash.zip a class")


def test_pixel_table_next_to_figures_is_reported(source):
    write_pixel_table(source, "signs.csv", 24)
    source.write_images("charts/c{}.png", 5)
    [dataset] = source.assert_extract_fails("signs.csv contains pixels.*charts/").values()
    assert len(dataset.label_by_id) == 24


@pytest.mark.parametrize("readable_count", [0, 8])
def test_table_of_unsupported_images_reports_their_format(source, readable_count):
    images = source.write_images("im{}.png", readable_count)
    dicom_files = [f"scan{index}.dcm" for index in range(4)]
    for name in dicom_files:
        (source.root / name).write_bytes(DICOM_BYTES)
    source.write_label_table("t.csv", "id,label", [*images, *dicom_files], "{stem},{tree}")
    source.assert_extract_fails("DICOM")


def test_camera_raw_preview_is_not_read_as_an_image(source):
    images = source.write_class_images("CLASS/{}.jpg")
    for image, tiff in zip(images, source.write_class_images("CLASS/{}.tif"), strict=True):
        (source.root / tiff).rename(source.root / f"{image[:-3]}NEF")
    assert set(source.run_extract().label_by_id) == set(images)


@pytest.mark.parametrize(
    ("path_template", "content_template"),
    [
        ("{directory}/{stem}.cls", "{label}"),
        ("{directory}/{stem}.txt", "{code}"),
        ("{directory}/{stem}.txt", "{index}.25"),
        ("labels/{stem}.txt", "{code} 0.{index}1 0.{index}2 0.5 0.5"),
        ("{directory}/{stem}.png.json", '{{"id": {index}, "file": "{stem}.png", "class": {code}}}'),
        ("{directory}/{stem}.json", '{{"flags": {{"oak": {is_oak}, "elm": {is_elm}}}}}'),
        ("{directory}/{stem}.xml", "<a><name>{label}</name><x>{index}</x><y>{y}</y></a>"),
    ],
)
def test_sidecar_label_files_are_reported(source, path_template, content_template):
    images = source.write_class_images("CLASS/CLASS{}.png", 8, class_names=("monday", "friday"))
    for index, (image, label) in enumerate(make_alternating_labels(images).items()):
        directory, stem = image[:-4].split("/")
        content = content_template.format(
            stem=stem,
            label=label,
            code=index % 2,
            index=index,
            y=index // 2,
            is_oak=json.dumps(index % 2 == 0),
            is_elm=json.dumps(index % 2 == 1),
        )
        source.write_lines(path_template.format(directory=directory, stem=stem), content)
    source.assert_extract_fails(rf"Each image has a \.{path_template.rpartition('.')[2]} file")


def test_photo_sidecars_and_project_files_are_ignored(source):
    images = source.write_class_images("CLASS/IMG_{}.png", 8)
    for index, image in enumerate(images):
        source.write_lines(f"{image[:-4]}.MOV", "film")
        source.write_lines(f"{image[:-4]}.xmp", f"<rating>{index % 2}</rating>")
        metadata = {"title": image, "taken": 1_700_000_000 + index}
        source.write_lines(f"{image}.json", json.dumps(metadata))
        source.write_lines(f"scripts/step{index}.py", "pass")
    assert source.run_extract().label_by_id == {image: image[:3] for image in images}


@pytest.mark.parametrize(
    ("name", "line_template"),
    [
        ("labels.yaml", "{image}: {tree}"),
        ("t.arff", "{image},{tree}"),
        ("LABELS", "{image} {tree}"),
    ],
)
def test_unsupported_file_that_lists_images_is_reported(source, name, line_template):
    source.write_label_table(name, "", source.write_class_images("CLASS/{}.png"), line_template)
    source.assert_extract_fails(f"{name} names the images")


@pytest.mark.parametrize("pattern", ["figures/{}.png", "Paper_Images/{}.png", "misc/step{}of.jpg"])
def test_figure_directory_is_rejected_unless_task_is_explicit(source, pattern):
    images = source.write_class_images("CLASS/{}.png", 10)
    directory = source.write_images(pattern, 2)[0].partition("/")[0]
    [dataset] = source.assert_extract_fails(f"{directory}/ seems to contain figures").values()
    assert set(dataset.label_by_id) == set(images)
    assert directory in source.run_extract(task="class").classes


def test_rare_class_is_accepted(source):
    source.write_class_images("CLASS/CLASS_{}.png", 20)
    source.write_images("red ash/red ash ({}).png", 2)
    assert source.run_extract().classes == ("elm", "oak", "red ash")


def test_no_suggested_fix_makes_figures_a_class(source):
    images = source.write_class_images("IMAGES/CLASS_{}.png", 15)
    images += source.write_class_images("Val/CLASS_9{}.png", 2)
    source.write_images("Workflow/Overview{}.png", 1)
    source.copy_file("Workflow/Overview0.png", "Workflow/Steps.png")
    (source.root / "Workflow/Overview0.png").rename(source.root / "Workflow/Overview.png")
    fixed_datasets = source.assert_extract_fails("Is Val/ a split").values()
    assert all("Workflow" not in dataset.classes for dataset in fixed_datasets)
    assert set(images) in [
        set(dataset.label_by_id) for dataset in fixed_datasets if dataset.classes == ("elm", "oak")
    ]


def test_images_outside_source_splits_are_reported(source):
    images = source.write_class_images("train/CLASS/{}.png")
    images += source.write_class_images("test/CLASS/{}.png")
    source.write_class_images("icons/CLASS/{}.png", 1)
    fixed_datasets = source.assert_extract_fails("icons/elm/", label_pattern="([^/]+)/[^/]*$")
    without_icons, with_icons = fixed_datasets.values()
    assert set(without_icons.label_by_id) == set(images)
    assert len(with_icons.label_by_id) == 26
    assert len(get_split_ids(with_icons, "test")) == 12


def test_table_dataset_and_directory_dataset_are_both_suggested(source):
    table_images = source.write_images("leaf/{}.png", 12)
    source.write_label_table("t.csv", "id,stress", table_images, "{stem},{tree}")
    for split in ("train", "test"):
        source.write_class_images(f"spots/{split}/CLASS/s{{}}.png", 4, class_names=("rust", "scab"))
    fixed_datasets = source.assert_extract_fails("spots/ has class directories")
    table_dataset, directory_dataset = fixed_datasets.values()
    assert table_dataset.label_by_id == make_alternating_labels(table_images)
    assert directory_dataset.classes == ("rust", "scab")


def test_table_is_not_ignored_because_of_its_name(source):
    images = source.write_images("may/a{}.png") + source.write_images("june/b{}.png")
    source.write_label_table("submissions.csv", "file,label", images)
    fixed_datasets = source.assert_extract_fails("submissions.csv names the images")
    dataset = fixed_datasets["-S data.table=submissions.csv"]
    assert dataset.label_by_id == make_alternating_labels(images)


def test_duplicate_pixel_table_is_read_once(source):
    for name in ("signs.csv", "signs/signs.csv"):
        write_pixel_table(source, name, 12)
    [dataset] = source.assert_extract_fails("signs/signs.csv is a copy").values()
    assert len(dataset.label_by_id) == 12


@pytest.mark.parametrize(
    "layouts",
    [
        ["a/oak/{}.png", "a/elm/{}.png", "b/oak/{}.png", "b/elm/{}.png"],
        ["train/oak/{}.png", "extra/elm/{}.png", "final_test/{}.png"],
        ["oak/{}.png", "elm/{}.png"],
        ["{}.png"],
    ],
)
def test_error_ends_with_label_table_hint_that_works(source, layouts):
    images = [image for layout in layouts for image in source.write_images(layout, 8)]
    source.write_lines("notes.json", json.dumps(dict.fromkeys(images, "?")))
    source.assert_extract_fails("notes.json")
    assert source.error_message.endswith(LABEL_TABLE_HINT)

    header = LABEL_TABLE_HINT.splitlines()[-2].strip()
    source.write_label_table("mine.csv", header, images, "{image},{tree},,g{n}")
    dataset = source.run_extract(table="mine.csv", group="group")
    assert dataset.label_by_id == make_alternating_labels(images)
