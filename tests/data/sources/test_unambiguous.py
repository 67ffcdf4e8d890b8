"""Sources with a single valid interpretation, which extract reads without overrides."""

import io
import json
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from steadfit.runtime.errors import SteadfitError
from tests.support.builders import save_image
from tests.support.sources import get_split_ids, make_alternating_labels, make_noise_image


def write_shard(path, labels, class_names=None):
    """Write a Parquet file in the Hugging Face format, with one embedded image per label."""

    def make_image_cell(index):
        buffer = io.BytesIO()
        Image.fromarray(make_noise_image(f"{path.name}{index}")[..., 0]).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    table = pa.table({"image": list(map(make_image_cell, range(len(labels)))), "label": labels})
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": class_names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table.replace_schema_metadata(metadata), path, row_group_size=4)


@pytest.mark.parametrize("index_name", ["", "id", "Unnamed: 0"])
def test_path_column_takes_precedence_over_row_index(source, index_name):
    images = source.write_images("img/{}.png", 12)[::-1]
    header = f"{index_name},where,label"
    source.write_label_table("t.csv", header, images, "{n},/mnt/old/{image},{tree}")
    assert source.run_extract().label_by_id == make_alternating_labels(images)


def test_external_path_matches_by_longest_suffix(source):
    images = source.write_images("may/{}.png") + source.write_images("june/{}.png")
    source.write_label_table("t.csv", "path,label", images, "gs://bucket/{image},{tree}")
    assert source.run_extract().label_by_id == make_alternating_labels(images)
    (source.root / "may/0.png").unlink()
    source.assert_extract_fails("line 2: no image matches 'gs://bucket/may/0.png'")


def test_different_paths_matching_one_image_are_rejected(source):
    images = source.write_images("img/{}.png")
    paths = [f"/{directory}/{image[4:]}" for directory in "ab" for image in images]
    source.write_label_table("t.csv", "path,label", paths)
    source.assert_extract_fails("'/b/0.png' and '/a/0.png' both match img/0.png")


def test_directory_column_disambiguates_file_names(source):
    images = source.write_images("north/{}.png") + source.write_images("south/{}.png")
    labels = make_alternating_labels(images)
    rows = (f"{image[6:]},{image[:5]},{label}" for image, label in labels.items())
    source.write_lines("t.csv", "file,site,label", *rows)
    assert source.run_extract().label_by_id == labels


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_determines_encoding(source, encoding):
    images = source.write_images("{}.png", 8)
    source.write_label_table("t.csv", "file\tlabel", images, "{image}\té{tree}", encoding=encoding)
    assert source.run_extract().classes == ("éelm", "éoak")


@pytest.mark.parametrize("file_name", ["t.xlsx", "t.jsonl", "t.parquet"])
def test_typed_table_cells_are_read_as_strings(source, file_name):
    images = source.write_images("img/{}.png", 9)
    frame = pd.DataFrame({"id": range(9), "label": ["007", "NA", "é"] * 3, "notes": [None] * 9})
    if file_name == "t.jsonl":
        frame.to_json(source.root / file_name, orient="records", lines=True)
    else:
        (frame.to_excel if "xlsx" in file_name else frame.to_parquet)(source.root / file_name)
    assert source.run_extract().label_by_id == dict(zip(images, frame.label, strict=True))


def test_sheet_names_define_splits(source):
    images = source.write_images("{}.png", 12)
    frame = pd.DataFrame(make_alternating_labels(images).items(), columns=["file", "label"])
    with pd.ExcelWriter(source.root / "t.xlsx") as writer:
        for name, sheet in (("Notes", frame[:0]), ("Train", frame[:8]), ("Test", frame[8:])):
            sheet.to_excel(writer, sheet_name=name, index=False)
    assert get_split_ids(source.run_extract(), "test") == set(images[8:])


def test_list_file_allows_spaces_in_names_and_labels(source):
    images = source.write_images("my photo {}.png", 8)
    labels = dict(zip(images, ["Ankle boot", "Bag"] * 4, strict=True))
    source.write_lines("list.txt", *(f"{image} {label}" for image, label in labels.items()))
    assert source.run_extract().label_by_id == labels


def test_one_hot_columns_can_differ_between_splits(source):
    train_images = source.write_images("train/{}.png", 9)
    test_images = source.write_images("test/{}.png", 2)
    rows = [
        f"{image[6:]}, {index % 3 == 0:d}, {index % 3 == 1:d}, {index % 3 == 2:d}"
        for index, image in enumerate(train_images)
    ]
    source.write_lines("train/_classes.csv", "filename, ash, y, oak", *rows)
    source.write_lines("test/_classes.csv", "filename, oak", "0.png, 1", "1.png, 1")
    labels = ["ash", "y", "oak"] * 3 + ["oak"] * 2
    expected = dict(zip(train_images + test_images, labels, strict=True))
    assert source.run_extract().label_by_id == expected


@pytest.mark.parametrize("params", [{}, {"label_column": "label"}, {"label_column": 2}])
def test_table_without_label_column_is_unlabeled(source, params):
    train_images = source.write_images("train/{}.png", 8)
    test_images = source.write_images("test/{}.png")
    source.write_label_table("train.csv", "file,label,lens", train_images, "{image},{tree},wide")
    source.write_label_table("test.csv", "file,lens", test_images)
    dataset = source.run_extract(**params)
    assert dataset.label_by_id == make_alternating_labels(train_images)
    assert "Skipped 6 images" in dataset.result.format_summary()


def test_class_name_table_is_not_used_as_labels(source):
    images = source.write_images("img/{}.png", 8)
    source.write_lines("train.csv", "id,label", *(f"{index},{index % 2}" for index in range(8)))
    source.write_lines("names.csv", "label,name", "0,oak", "1,elm")
    dataset = source.run_extract()
    assert dataset.label_by_id == {image: str(index % 2) for index, image in enumerate(images)}
    assert "names.csv" in dataset.result.format_summary()


@pytest.mark.parametrize(("table_split", "directory_split"), [("train", "val"), ("val", "train")])
def test_splits_can_mix_table_and_directory_labels(source, table_split, directory_split):
    directory_images = source.write_class_images(f"{directory_split}/CLASS/c{{}}.png")
    table_images = source.write_images(f"{table_split}/t{{}}.png", 10)
    source.write_label_table(f"{table_split}.csv", "ImageId,Class", table_images, "{stem},{tree}")
    dataset = source.run_extract()
    directory_labels = {image: image.split("/")[1] for image in directory_images}
    assert dataset.label_by_id == make_alternating_labels(table_images) | directory_labels
    expected_ids = {image_id for image_id in dataset.split_by_id if image_id.startswith("val/")}
    assert get_split_ids(dataset, "val") == expected_ids


@pytest.mark.parametrize(
    ("header", "split_values"),
    [
        ("file,label,split", ["", "Test"]),
        ("file,label,phase", ["train", "test"]),
        ("file,label,Usage", ["Training", "PublicTest"]),
        ("", ["TRAIN", "TEST"]),
    ],
)
def test_split_column_is_detected_by_name_or_values(source, header, split_values):
    images = source.write_images("{}.png", 14)
    rows = (
        f"{image},{label},{split_values[index > 9]}"
        for index, (image, label) in enumerate(make_alternating_labels(images).items())
    )
    source.write_lines("t.csv", header, *rows)
    assert get_split_ids(source.run_extract(), "test") == set(images[10:])
    assert get_split_ids(source.run_extract(split_column="none"), "test") != set(images[10:])


def test_list_files_define_splits_of_class_directories(source):
    images = source.write_class_images("images/CLASS/{}.png", 10)
    source.write_images("images/oak/unlisted{}.png", 1)
    paths_by_split = {"train": images[::2], "val": images[1::4], "test": images[3::4]}
    trainval_paths = paths_by_split["train"] + paths_by_split["val"]
    for name, paths in (paths_by_split | {"trainval": trainval_paths}).items():
        source.write_lines(f"meta/{name}.txt", *(path[7:-4] for path in paths))
    dataset = source.run_extract()
    expected = {path[7:]: split for split, paths in paths_by_split.items() for path in paths}
    assert dataset.split_by_id == expected
    assert "val and test come from meta/test.txt, meta/val.txt" in dataset.result.format_summary()


@pytest.mark.parametrize(
    "splits_by_directory",
    [
        {"train": "train", "eval": "val", "test": "test"},
        {"trainval": "train", "eval": "test"},
        {"set/seg_train/seg_train": "train", "set/seg_test/seg_test": "test"},
        {"train/images": "train", "test/images": "test"},
        {"train/train": "train", "train/val": "val", "test": "test"},
    ],
)
def test_split_directories_are_detected_at_any_depth(source, splits_by_directory):
    for directory in splits_by_directory:
        source.write_class_images(f"{directory}/CLASS/{{}}.png")
    wrapper = "set/" if "set" in directory else ""
    source.write_images(f"{wrapper}seg_pred/seg_pred/{{}}.png", 2)
    dataset = source.run_extract()
    assert dataset.classes == ("elm", "oak")
    for directory, split in splits_by_directory.items():
        prefix = f"{directory.removeprefix('set/')}/"
        image_ids = {image_id for image_id in dataset.split_by_id if image_id.startswith(prefix)}
        assert len(image_ids) == 12
        assert split == "train" or get_split_ids(dataset, split) == image_ids


def test_split_directories_apply_to_table_labels(source):
    images = source.write_images("img/train/{}.png", 10) + source.write_images("img/test/{}.png", 4)
    source.write_label_table("train.csv", "path,label", images[:10])
    source.write_label_table("more.csv", "path,label", images[10:])
    assert get_split_ids(source.run_extract(), "test") == set(images[10:])


@pytest.mark.parametrize(
    "class_names",
    [
        ("positive_test", "negative_test"),
        ("valid", "invalid", "unsure"),
        ("test_tube", "bullet_train", "flask"),
        ("mask", "no_mask"),
        ("0.5", "1.5"),
    ],
)
def test_class_names_can_resemble_splits_masks_or_numbers(source, class_names):
    source.write_class_images("CLASS/{}.png", class_names=class_names)
    dataset = source.run_extract()
    assert set(dataset.classes) == set(class_names)
    assert "split off" in dataset.result.notes[1]


def test_class_named_train_stays_in_its_split(source):
    source.write_class_images("train/CLASS/{}.png", class_names=("train", "bus"))
    test_images = source.write_class_images("test/CLASS/{}.png", class_names=("train", "bus"))
    assert get_split_ids(source.run_extract(), "test") == set(test_images)


@pytest.mark.parametrize("file_name", ["soil_test_results.csv", "test.csv"])
def test_single_table_named_test_is_not_a_test_split(source, file_name):
    images = source.write_images("img/{}.png", 12)
    source.write_label_table(file_name, "file,label", images)
    assert source.run_extract().label_by_id == make_alternating_labels(images)


def test_non_table_text_files_are_skipped_and_counted(source):
    images = source.write_class_images("CLASS/{}.png")
    for image in images:
        source.write_lines(f"{image[:-4]}.txt", "0 0.5 0.5 0.1 0.1")
    source.write_lines(
        "README.txt", 'Café "photos,', "such as oak/0.png", "by", "me", encoding="cp1252"
    )
    assert "Skipped 13 other files" in source.run_extract().result.format_summary()


def test_rows_of_excluded_images_are_dropped(source):
    images = source.write_images("good/{}.png", 8) + source.write_images("[bad]/{}.png")
    source.write_label_table("t.csv", "file,label", images)
    expected = make_alternating_labels(images[:8])
    for pattern in ("[[]bad]", "./[[]bad]/", "**/*]/*.png"):
        assert source.run_extract(exclude=[pattern]).label_by_id == expected
    source.assert_extract_fails("'worse' matches no file", exclude="worse")


def test_label_pattern_must_match_every_training_image(source):
    source.write_class_images("CLASS-{}.png")
    source.write_images("unmatched{}.png", 1)
    [dataset] = source.assert_extract_fails("misses 1 image", label_pattern="([a-z]+)-").values()
    assert dataset.classes == ("elm", "oak")


def test_shards_provide_images_splits_and_class_names(source):
    for name, labels in (("train-0-of-2", [0, 1] * 4), ("train-1-of-2", [1] * 4)):
        write_shard(source.root / f"data/{name}-ab12.parquet", labels, ["oak", "elm"])
    write_shard(source.root / "data/validation-0-of-1-cd34.parquet", [1, 0], ["oak", "elm"])
    write_shard(source.root / "data/test-0-of-1-ef56.parquet", [-1] * 3, ["oak", "elm"])
    dataset = source.run_extract()
    assert (dataset.classes, len(dataset.split_by_id)) == (("oak", "elm"), 14)
    val_ids = get_split_ids(dataset, "val")
    [elm_id] = (image_id for image_id in val_ids if dataset.label_by_id[image_id] == "elm")
    expected_image = make_noise_image("validation-0-of-1-cd34.parquet0")
    assert np.array_equal(dataset.image_by_id[elm_id], expected_image)
    assert "data/test-0-of-1-ef56.parquet" in dataset.result.format_summary()


def test_shard_variants_are_not_merged(source):
    write_shard(source.root / "full/train.parquet", [0, 1] * 4)
    write_shard(source.root / "cropped/train.parquet", [0, 1] * 3)
    datasets = source.assert_extract_fails("Which variant").values()
    assert [len(dataset.split_by_id) for dataset in datasets] == [6, 8]


def test_white_image_on_transparent_background_uses_alpha_channel(source):
    for image in source.write_class_images("CLASS/{}.png"):
        white_pixels = np.full((8, 8, 3), 255, np.uint8)
        save_image(source.root / image, np.dstack([white_pixels, make_noise_image(image)]))
    actual = source.run_extract().image_by_id["oak/0.png"]
    assert np.array_equal(actual, make_noise_image("oak/0.png"))


def test_errors_name_nested_archives_and_multiband_tiffs(source):
    source.write_lines("elm.zip", "")
    source.assert_extract_fails(r"no images, only archives \(elm.zip\)")
    source.write_class_images("CLASS/{}.png")
    path = source.root / "oak/bands.tif"
    Image.new("RGB", (8, 8)).save(path)
    # Pillow ignores an override of SamplesPerPixel (tag 277), so patch its IFD entry.
    old_entry, new_entry = (struct.pack("<HHIH", 277, 3, 1, count) for count in (3, 13))
    path.write_bytes(path.read_bytes().replace(old_entry, new_entry))
    with pytest.raises(SteadfitError, match="a TIFF with 13 bands"):
        source.run_extract()


@pytest.mark.parametrize(
    "cell_template", ["{n}", "{n}.0", "https://example.org/a%20b/{stem}.png?w=1"]
)
def test_spreadsheet_numbers_and_urls_match_zero_padded_names(source, cell_template):
    images = source.write_images("a b/{:03}.png", 12)
    source.write_label_table("t.csv", "id,label", images, cell_template + ",{tree}")
    assert source.run_extract().label_by_id == make_alternating_labels(images)


def test_fully_unlabeled_test_split_is_skipped(source):
    images = source.write_images("{}.png", 14)
    labels = make_alternating_labels(images[:10])
    train_rows = [f"{image},{label},train" for image, label in labels.items()]
    test_rows = [f"{image},,test" for image in images[10:]]
    source.write_lines("t.csv", "file,label,split", *train_rows, *test_rows)
    assert source.run_extract().label_by_id == labels
