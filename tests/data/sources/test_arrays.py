"""Sources that store pixels as arrays: IDX, CIFAR, `.npz` and pixel tables."""

import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfit.data.decoding import ImageDecoder
from steadfit.data.manifest import Sample
from steadfit.data.scan import scan_image, scan_images
from steadfit.formats.dataset import Split
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import encode_idx, make_labeled_arrays

TRAIN_IMAGES, TRAIN_LABELS = make_labeled_arrays(30)
TEST_IMAGES, TEST_LABELS = make_labeled_arrays(9, first_seed=100)
ARRAYS_BY_SPLIT = {"train": (TRAIN_IMAGES, TRAIN_LABELS), "test": (TEST_IMAGES, TEST_LABELS)}


def assert_test_split_equals(dataset, expected_images, expected_labels):
    assert np.array_equal(dataset.splits["test"].images, expected_images)
    assert np.array_equal(dataset.splits["test"].labels, expected_labels)


def format_pixel_table(images, labels, header=None, row_template="{label},{pixels}"):
    header = header or "label," + ",".join(f"pixel{index}" for index in range(images[0].size))
    rows = (
        row_template.format(label=label, pixels=",".join(map(str, image.ravel())), index=index)
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    )
    return "\n".join([header, *rows]) + "\n"


def test_idx_preserves_test_split_and_rejects_truncated_file(tmp_path, prepare):
    directory = tmp_path / "d/raw"
    directory.mkdir(parents=True)
    for prefix, (images, labels) in zip(("train", "t10k"), ARRAYS_BY_SPLIT.values(), strict=True):
        (directory / f"{prefix}-images-idx3-ubyte.gz").write_bytes(encode_idx(images[..., 0]))
        (directory / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(encode_idx(labels))
    assert_test_split_equals(prepare(tmp_path / "d"), TEST_IMAGES, TEST_LABELS)
    (directory / "t10k-images-idx3-ubyte.gz").write_bytes(encode_idx(TEST_IMAGES[..., 0])[:500])
    with pytest.raises(SteadfitError, match=r"t10k-images-idx3-ubyte\.gz is corrupt"):
        prepare(tmp_path / "d")


@pytest.mark.parametrize("variant", ["cifar-10", "cifar-100", "binary"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar_batches_provide_test_split_and_class_names(tmp_path, prepare, variant, protocol):
    directory = tmp_path / "d"
    directory.mkdir()
    images, labels = make_labeled_arrays(30, size=32, channels=3)
    pixels = images.transpose(0, 3, 1, 2).reshape(30, -1)
    if variant == "cifar-100":
        key_prefix, batch_files, metadata_file = b"fine_", ("train", "test"), "meta"
    else:
        key_prefix, batch_files, metadata_file = b"", ("data_batch_1", "test_batch"), "batches.meta"
    for name, rows in zip(batch_files, (slice(0, 24), slice(24, 30)), strict=True):
        if variant == "binary":
            np.column_stack([labels, pixels])[rows].astype("u1").tofile(directory / f"{name}.bin")
        else:
            batch = {b"data": pixels[rows], key_prefix + b"labels": labels[rows].tolist()}
            (directory / name).write_bytes(pickle.dumps(batch, protocol))
    metadata = {key_prefix + b"label_names": [b"z", b"y", b"x"]}
    (directory / metadata_file).write_bytes(pickle.dumps(metadata, protocol))
    dataset = prepare(directory)
    assert dataset.classes == ("z", "y", "x")
    assert_test_split_equals(dataset, images[24:], labels[24:])


def test_cifar_pickle_cannot_execute_code(tmp_path, prepare):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    (tmp_path / "d").mkdir()
    (tmp_path / "d/data_batch_1").write_bytes(pickle.dumps({"data": DirectoryCreator()}))
    with pytest.raises(SteadfitError, match="never run"):
        prepare(tmp_path / "d")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("key_template", "convert_images", "convert_labels"),
    [
        ("x_{} y_{}", lambda x: x[..., 0], lambda y: y),
        ("{}_images {}_labels", lambda x: x, lambda y: y[:, None]),
        ("X_{} Y_{}", lambda x: x.transpose(0, 3, 1, 2) / 255, lambda y: np.eye(3)[y]),
    ],
)
def test_npz_accepts_common_keys_and_shapes(
    tmp_path, prepare, key_template, convert_images, convert_labels
):
    arrays = {}
    for split, (images, labels) in ARRAYS_BY_SPLIT.items():
        images_key, labels_key = key_template.format(split, split).split()
        arrays |= {images_key: convert_images(images), labels_key: convert_labels(labels)}
    np.savez_compressed(tmp_path / "d.npz", **arrays)
    assert_test_split_equals(prepare(tmp_path / "d.npz"), TEST_IMAGES, TEST_LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": TRAIN_IMAGES}, "needs pairs"),
        ({"x": TRAIN_IMAGES - 128.0, "y": TRAIN_LABELS}, "scale them"),
        ({"x": TRAIN_IMAGES, "y": np.full((30, 3), 2)}, "needs one label"),
        ({"x": TRAIN_IMAGES, "y": TRAIN_LABELS.astype(object)}, "allow_pickle"),
        ({"x": TRAIN_IMAGES, "y": TEST_LABELS}, "30 images but 9 labels"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, prepare, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(SteadfitError, match=message):
        prepare(tmp_path / "d.npz")


def test_square_pixel_count_yields_square_images(tmp_path, prepare):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/train.csv").write_text(format_pixel_table(TRAIN_IMAGES, TRAIN_LABELS))
    test_table = format_pixel_table(TEST_IMAGES, TEST_LABELS).replace(",", ";")
    (tmp_path / "d/test.csv").write_text("A title\n\n" + test_table)
    assert_test_split_equals(prepare(tmp_path / "d"), TEST_IMAGES, TEST_LABELS)


@pytest.mark.parametrize(
    ("header", "row_template", "params"),
    [
        ("a,b,c,d,e,Label", "{pixels},{label}", {}),
        ("id,label,0,1,2,3,4", "{index},{label},{pixels}", {}),
        (" ", "{label},{pixels}", {"label_column": 1}),
    ],
)
def test_non_square_pixel_count_yields_single_row_images(
    tmp_path, prepare, header, row_template, params
):
    images = TRAIN_IMAGES[:, :1, :5]
    (tmp_path / "t.csv").write_text(format_pixel_table(images, TRAIN_LABELS, header, row_template))
    dataset = prepare(tmp_path / "t.csv", **params)
    ids = [f"t.csv/{index}" for index in range(30)]
    assert np.array_equal([dataset.image_by_id[image_id] for image_id in ids], images)
    assert [dataset.label_by_id[image_id] for image_id in ids] == list(map(str, TRAIN_LABELS))


@pytest.mark.parametrize("columns", [("p1", "p2", "p10"), ("red", "green", "blue")])
def test_pixel_columns_are_matched_by_name(tmp_path, prepare, columns):
    (tmp_path / "d").mkdir()
    images = TRAIN_IMAGES[:, :1, :3]
    for split, stride in (("test", 1), ("train", -1)):
        header = ",".join(["label", *columns[::stride]])
        table = format_pixel_table(images[:, :, ::stride], TRAIN_LABELS, header)
        (tmp_path / f"d/{split}.csv").write_text(table)
    image_by_id = prepare(tmp_path / "d").image_by_id
    assert np.array_equal([image_by_id["train/0"], image_by_id["test/0"]], [images[0]] * 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2,256", "line 32: '256' is not a pixel"),
        ("1,2", "has 2 cells"),
        ("1.0,1,2", "case or formatting"),
    ],
)
def test_invalid_pixel_row_is_reported(tmp_path, prepare, line, message):
    table = format_pixel_table(TRAIN_IMAGES[:, :1, :2], TRAIN_LABELS)
    (tmp_path / "t.csv").write_text(table + line)
    with pytest.raises(SteadfitError, match=message):
        prepare(tmp_path / "t.csv")


def test_pixel_table_without_rows_is_reported(source):
    source.write_lines("t.csv", "label,p1,p2")
    source.assert_extract_fails("t.csv has no rows")


def test_corrupt_prepared_array_is_detected(tmp_path, prepare):
    np.savez(tmp_path / "d.npz", x=TRAIN_IMAGES, y=TRAIN_LABELS)
    path = prepare(tmp_path / "d.npz").directory / "train.npy"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(SteadfitError, match=r"train\.npy is corrupt.*dvc repro"):
        Split.load(path.parent, "train")


@given(st.integers(1, 90), st.integers(1, 30), st.sampled_from([1, 3]))
def test_batched_array_scan_matches_per_image_scan(height, width, channels):
    images = np.random.default_rng(0).integers(0, 256, (4, height, width, channels), np.uint8)
    images[1] = images[1, ..., :1]
    scan_results, _ = scan_images([Sample("", (), image) for image in images], ImageDecoder(1))
    assert [image_info for _, image_info in scan_results] == list(map(scan_image, images))
