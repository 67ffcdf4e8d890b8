"""Ambiguous sources. `assert_extract_fails` runs every command that the error suggests."""

import json
import zipfile

import pytest
from dvc.utils.hydra import to_hydra_overrides
from hypothesis import given
from hypothesis import strategies as st

from steadfit.data.ambiguity import _format_hydra_value
from steadfit.data.labels import detect_non_default_task
from tests.support.builders import save_image
from tests.support.sources import get_split_ids, make_alternating_labels, make_noise_image


@given(st.lists(st.text("a0 ,.'\"\\[]()=*é$#:", min_size=1) | st.just("null"), min_size=1))
def test_override_values_round_trip_through_dvc_parser(names):
    for value in (names[0], tuple(names)):
        [override] = to_hydra_overrides([f"key={_format_hydra_value(value)}"])
        parsed_value = override.value()
        items = parsed_value if isinstance(parsed_value, list) else [parsed_value]
        assert list(map(str, items)) == (names if isinstance(value, tuple) else [value])


def test_only_valid_label_columns_are_suggested(source):
    images = source.write_images("img/{}.png", 12)
    header = 'note_id,who,"tree (kind)",image'
    source.write_label_table("t.csv", header, images, "7{n},me,{tree},/upload/3/{stem}.png")
    [dataset] = source.assert_extract_fails("Which column of t.csv contains the labels").values()
    assert dataset.label_by_id == make_alternating_labels(images)


def test_one_suggestion_resolves_several_ambiguities(source):
    images = source.write_images("img/{}.png", 16)
    rows = (
        f"{image};{label}é;{'ab'[index < 8]};{index > 11}"
        for index, (image, label) in enumerate(make_alternating_labels(images).items())
    )
    source.write_lines("t.csv", "file;tree;plot;is_valid", *rows, encoding="cp1252")
    options = "-S data.encoding=cp1252 -S data.label_column=tree -S data.split_column=is_valid"
    dataset = source.assert_extract_fails("not UTF-8")[options]
    assert dataset.classes == ("elmé", "oaké")
    assert get_split_ids(dataset, "val") == set(images[12:])


def test_numeric_split_column_is_ambiguous(source):
    images = source.write_images("{}.png", 8)
    source.write_label_table("t.csv", "file,label,partition", images, "{image},{tree},{n}")
    assert list(source.assert_extract_fails("define the splits")) == ["-S data.split_column=none"]


def test_numeric_file_column_is_ambiguous_next_to_unmatched_urls(source):
    images = source.write_images("{}.png", 8)
    row_template = "{n},https://example.org/x{n}.jpg,{tree}"
    source.write_label_table("t.csv", "id,url,label", images, row_template)
    [dataset] = source.assert_extract_fails("Which column of t.csv names the images").values()
    assert dataset.label_by_id == make_alternating_labels(images)


@pytest.mark.parametrize(
    ("file_name", "header", "row_template", "message"),
    [
        ("t.csv", "file,label", "x{n}.jpg,{tree}", "names none of the images"),
        ("t.csv", "id,label", "x{n},{tree}", "names none of the images"),
        ("subset.txt", "", "{image}", "subset.txt names the images, but has no labels"),
        ("t.csv", "file,label", "{image},{tree}", "They differ on oak/1.png"),
        ("t.ods", "", "", "t.ods may contain labels"),
        ("t.xlsx", "", "", "t.xlsx cannot be read as a table"),
    ],
)
def test_directories_do_not_silently_override_table(
    source, file_name, header, row_template, message
):
    images = source.write_class_images("CLASS/{}.png")
    source.write_label_table(file_name, header, images, row_template)
    *_, directory_dataset = source.assert_extract_fails(message).values()
    assert directory_dataset.label_by_id == {image: image[:3] for image in images}


def test_unsupported_json_with_image_names_is_reported(source):
    labels = make_alternating_labels(source.write_class_images("CLASS/{}.png"))
    source.write_lines("labels.json", json.dumps(labels))
    assert len(source.assert_extract_fails("labels.json names the images")) == 1


def test_directory_labels_combine_with_table_splits(source):
    images = source.write_class_images("CLASS/{}.png", 8)
    rows = (
        f"{image},{index % 3},{'test' if index % 4 == 0 else 'train'}"
        for index, image in enumerate(images)
    )
    source.write_lines("t.csv", "file,camera,split", *rows)
    dataset = source.assert_extract_fails("or from the directories")["-S data.label_column=none"]
    assert dataset.classes == ("elm", "oak")
    assert get_split_ids(dataset, "test") == set(images[::4])


def test_conflicting_tables_are_not_merged(source):
    images = source.write_images("{}.png", 8)
    source.write_label_table("new.csv", "file,label", images)
    source.write_label_table("old.csv", "file,label", images[::-1])
    dataset = source.assert_extract_fails("has two labels")["-S data.table=new.csv"]
    assert dataset.label_by_id == make_alternating_labels(images)


def test_table_does_not_silently_move_test_images_to_train(source):
    images = source.write_images("train/a{}.png", 8) + source.write_images("test/b{}.png")
    source.write_label_table("train.csv", "file,label", images[2:])
    source.write_label_table("val.csv", "file,label", images[:2])
    datasets = source.assert_extract_fails("Do the splits come from train.csv")
    assert get_split_ids(datasets["-S data.split_column=none"], "test") == set(images[8:])


def test_image_in_two_split_lists_is_reported(source):
    images = source.write_class_images("CLASS/{}.png", 8)
    source.write_lines("train.txt", *images[:14])
    source.write_lines("test.txt", *images[13:])
    assert source.assert_extract_fails("elm/5.png: test by test.txt, and train by train.txt")


def test_names_matching_two_image_sets_are_ambiguous(source):
    source.write_images("notes/maps/{}.png", 12)
    photos = source.write_images("photos/{}.jpg", 12)
    source.write_label_table("notes/trainval.txt", "", photos[:8], "{stem} {tree}")
    source.write_label_table("notes/test.txt", "", photos[8:], "{stem} {tree}")
    _, dataset = source.assert_extract_fails("matches several images").values()
    assert dataset.label_by_id == make_alternating_labels(photos)
    assert get_split_ids(dataset, "test") == set(photos[8:])


@pytest.mark.parametrize(
    ("photo_pattern", "mask_pattern"),
    [
        ("CLASS/{}.jpg", "CLASS/{}.png"),
        ("CLASS/{}.png", "CLASS/{}_mask.png"),
        ("CLASS/images/{}.png", "CLASS/masks/{}.jpg"),
        ("images/CLASS/{}.png", "gt/CLASS/{}.png"),
    ],
)
def test_first_suggestion_excludes_segmentation_masks(source, photo_pattern, mask_pattern):
    photos = source.write_class_images(photo_pattern)
    for path in source.write_class_images(mask_pattern):
        mask = make_noise_image(path, size=2, level_count=2) * 255
        save_image(source.root / path, mask.repeat(8, 0).repeat(8, 1))
    dataset = next(iter(source.assert_extract_fails("data.exclude").values()))
    assert dataset.classes == ("elm", "oak")
    assert set(dataset.label_by_id) == {path.removeprefix("images/") for path in photos}


@pytest.mark.parametrize(
    ("class_pattern", "extra_pattern"),
    [
        ("CLASS/{}.png", "copy/CLASS/{}.png"),
        ("CLASS/{}.png", "test/{}.png"),
        ("data/CLASS/{}.png", "docs/{}.png"),
        ("train/CLASS/{}.png", "extra/CLASS/{}.png"),
    ],
)
def test_unrelated_directory_is_not_treated_as_class(source, class_pattern, extra_pattern):
    source.write_class_images(class_pattern, 8)
    source.write_class_images(extra_pattern, 3)
    datasets = source.assert_extract_fails("a class").values()
    summaries = [(dataset.classes, len(dataset.split_by_id)) for dataset in datasets]
    assert (("elm", "oak"), 16) in summaries


def test_class_directories_outside_splits_are_reported(source):
    for directory in ("train", "test", "train_extra"):
        source.write_class_images(f"{directory}/CLASS/{{}}.png")
    datasets = source.assert_extract_fails("in no split").values()
    assert [len(dataset.split_by_id) for dataset in datasets] == [24, 36]


def test_label_pattern_is_suggested_for_labels_in_file_names(source):
    images = source.write_class_images("train/CLASS.{}.png")
    source.write_images("test1/{}.png")
    [dataset] = source.assert_extract_fails("data.label_pattern").values()
    assert dataset.label_by_id == {image: image[6:9] for image in images}


def test_encodings_are_suggested_for_non_utf8_zip_names(source):
    zip_path = source.base_directory / "old.zip"
    with zipfile.ZipFile(zip_path, "w") as zip_file:
        for image in source.write_class_images("CLASS/{}.bmp", class_names=("f#hre", "oak")):
            zip_file.write(source.root / image, image)
    zip_path.write_bytes(zip_path.read_bytes().replace(b"f#hre/", "föhre/".encode("cp437")))
    datasets = source.assert_extract_fails("are not UTF-8", source=zip_path)
    assert datasets["-S data.encoding=cp437"].classes == ("föhre", "oak")


@pytest.mark.parametrize(
    ("cells", "expected_task"),
    [
        (["0.0", "0.33", "1.0"], "number"),
        (["1,5", "2,25", "3"], "number"),
        ([str(value * value) for value in range(60)], "number"),
        (["rust", "scab", "rust scab", "sound"], "tags"),
        (["a b", "b a", "c"], "tags"),
        (["red leaf;dry", "dry", "wet"], "tags"),
        (["0110", "1000", "0001"], "tags"),
        (["0 1", "1", "0", "2"], "tags"),
        (["7", "8", "1.0"], None),
        ([str(value) for value in range(200)], None),
        ([str(value) for value in range(18, 48)], "number"),
        (["Ankle boot", "Bag", "T-shirt/top"], None),
        (["red apple", "green apple", "red pepper", "green pepper", "apple"], None),
        (["tench, Tinca tinca", "crane, bird", "crane"], None),
    ],
)
def test_task_is_detected_from_label_values(cells, expected_task):
    assert detect_non_default_task({(cell,): 3 for cell in cells}) == expected_task


def test_float_labels_require_explicit_task(source):
    images = source.write_images("{}.png", 12)
    source.write_lines("t.csv", *(f"{image} {index % 2}.5" for index, image in enumerate(images)))
    dataset = source.assert_extract_fails("look like numbers")["-S data.task=class"]
    assert dataset.classes == ("0.5", "1.5")


def test_one_row_per_box_yields_tags_or_counts(source):
    images = source.write_images("{}.png", 12)
    boxes = [
        (image, label)
        for index, image in enumerate(images)
        for label in ["red cell", "white cell"] * (index + 1)
    ]
    rows = (f"{image},{label},{index}" for index, (image, label) in enumerate(boxes[1:]))
    source.write_lines("t.csv", "file,kind,xmin", *rows)
    tag_dataset, count_dataset = source.assert_extract_fails("Which column").values()
    assert tag_dataset.label_by_id["0.png"] == "white cell"
    assert tag_dataset.label_by_id["1.png"] == "red cell;white cell"
    assert (count_dataset.label_by_id["0.png"], count_dataset.label_by_id["1.png"]) == ("1", "4")
    red_cell_dataset = source.run_extract(label_column="count:red cell", task="number")
    assert red_cell_dataset.label_by_id["1.png"] == "2"


@pytest.mark.parametrize("file_name", ["labels.txt", "t.csv.gz", "imagelabels.mat"])
def test_label_file_that_cannot_be_joined_is_reported(source, file_name):
    source.write_label_table(file_name, "", source.write_class_images("CLASS/{}.png"), "{tree}")
    assert len(source.assert_extract_fails(file_name)) == 1


def test_split_lists_are_suggested_per_fold(source):
    images = source.write_class_images("CLASS/{}.png", 8)
    for fold in (0, 1):
        source.write_lines(f"train{fold}.txt", *images[1 - fold :: 2])
        source.write_lines(f"test{fold}.txt", *images[fold::2])
    first_fold, second_fold, _ = source.assert_extract_fails("two splits").values()
    assert get_split_ids(first_fold, "test") == set(images[::2])
    assert get_split_ids(second_fold, "test") == set(images[1::2])


def test_partial_split_names_are_ambiguous(source):
    images = source.write_images("all/{}.png", 8) + source.write_images("final_test/{}.png", 4)
    source.write_label_table("t.csv", "file,label", images)
    datasets = source.assert_extract_fails("Is final_test/ a split")
    assert list(datasets) == ["-S data.split_column=none"]
    source.write_label_table("t.csv", "file,label", images[:8])
    source.write_label_table("soil_test.csv", "file,label", images[8:])
    dataset, _ = source.assert_extract_fails("Does the name of soil_test.csv").values()
    assert get_split_ids(dataset, "test") == set(images[8:])


def test_several_classes_can_have_split_names(source):
    source.write_class_images("CLASS/{}.png", class_names=("train", "test", "bus", "exam"))
    *_, dataset = source.assert_extract_fails("Is test/ a split, or a class").values()
    assert (len(dataset.classes), len(dataset.split_by_id)) == (4, 24)
