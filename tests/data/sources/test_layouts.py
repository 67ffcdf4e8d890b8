"""Sources made of class directories and split directories, and archives of them."""

import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from steadfit.data import archives
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images import discovery
from tests.support.builders import make_band_image, save_image, write_class_directories


@pytest.fixture
def photo_directory(tmp_path):
    return write_class_directories(tmp_path / "photos")


def test_class_directories_yield_three_splits_with_every_class(photo_directory, prepare):
    save_image(photo_directory / "cat/2020/may/nested.png", make_band_image(0, 99))
    dataset = prepare(photo_directory, test_fraction=0.1)
    assert dataset.label_by_id["cat/2020/may/nested.png"] == "cat"
    assert (dataset.image_by_id["dog/1-3.png"] == make_band_image(1, 3)).all()
    assert all(set(split.labels) == {0, 1} for split in dataset.splits.values())


@pytest.mark.parametrize(
    "directories",
    [("train", "val", "test"), ("Training", "Validation", "TEST"), ("seg_train", "dev", "testSet")],
)
def test_split_directories_are_preserved(tmp_path, prepare, directories):
    for index, name in enumerate(directories):
        write_class_directories(tmp_path / "d" / name, images_per_class=3, first_seed=10 * index)
    expected_splits = dict(zip(directories, ("train", "val", "test"), strict=True))
    for image_id, split in prepare(tmp_path / "d").split_by_id.items():
        assert split == expected_splits[image_id.split("/")[0]]


def test_missing_split_is_generated_from_train(tmp_path, prepare):
    write_class_directories(tmp_path / "d/train")
    write_class_directories(tmp_path / "d/test", first_seed=50)
    split_by_id = prepare(tmp_path / "d").split_by_id
    pairs = {(image_id.split("/")[0], split) for image_id, split in split_by_id.items()}
    assert pairs == {("train", "train"), ("train", "val"), ("test", "test")}


def test_split_directories_inside_class_directories_are_preserved(tmp_path, prepare):
    write_class_directories(tmp_path / "d", ("cat/train", "dog/train", "cat/test", "dog/test"))
    dataset = prepare(tmp_path / "d")
    assert dataset.classes == ("cat", "dog")
    for image_id, split in dataset.split_by_id.items():
        assert ("/test/" in image_id) == (split == "test")


def test_class_can_be_named_train(tmp_path, prepare):
    dataset = prepare(write_class_directories(tmp_path / "d", ("bus", "train")))
    assert dataset.classes == ("bus", "train")


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("has_wrapper", [False, True])
def test_archive_yields_same_arrays_and_ids_as_directory(
    photo_directory, prepare, tmp_path, archive_format, has_wrapper
):
    root, base = (tmp_path, "photos") if has_wrapper else (photo_directory, ".")
    actual = prepare(shutil.make_archive(tmp_path / "a", archive_format, root, base))
    expected = prepare(photo_directory)
    assert actual.get_fingerprint() == expected.get_fingerprint()
    assert actual.split_by_id == expected.split_by_id


@pytest.mark.parametrize("wrapper", ["training_data", "pets-test"])
def test_wrapper_directory_with_split_name_is_ignored(tmp_path, prepare, wrapper):
    write_class_directories(tmp_path / "d" / wrapper / "train")
    write_class_directories(tmp_path / "d" / wrapper / "test", first_seed=50)
    expected = prepare(tmp_path / "d" / wrapper).get_fingerprint()
    assert prepare(tmp_path / "d").get_fingerprint() == expected


def test_output_is_independent_of_worker_count(photo_directory, prepare):
    expected = prepare(photo_directory, workers=0).get_fingerprint()
    assert prepare(photo_directory, workers=3).get_fingerprint() == expected


def test_hidden_and_system_files_are_ignored(photo_directory, prepare):
    expected = prepare(photo_directory).get_fingerprint()
    for name in (".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "README.md", "dog/README"):
        (photo_directory / name).write_text("x")
    for name in ("__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png"):
        save_image(photo_directory / name, make_band_image(0, 77))
    dataset = prepare(photo_directory)
    assert dataset.get_fingerprint() == expected
    assert "README.md" in dataset.result.format_summary()


def test_unlabeled_test_directory_is_skipped_and_reported(tmp_path, prepare):
    write_class_directories(tmp_path / "d/train")
    save_image(tmp_path / "d/test/1.png", make_band_image(0, 50))
    dataset = prepare(tmp_path / "d")
    assert len(dataset.split_by_id) == 20
    assert "steadfit predict" in dataset.result.format_summary()


def test_class_missing_from_test_does_not_shift_class_indices(tmp_path, prepare):
    write_class_directories(tmp_path / "d/train", "abc")
    write_class_directories(tmp_path / "d/test", "ac", first_seed=50)
    assert set(prepare(tmp_path / "d").splits["test"].labels) == {0, 2}


def test_numeric_class_names_are_in_natural_order(tmp_path, prepare):
    class_names = tuple(map(str, range(11)))
    dataset = prepare(write_class_directories(tmp_path / "d", class_names, images_per_class=3))
    assert dataset.classes == class_names


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (("train/a", "train/b", "test/zebra"), "train lacks: zebra"),
        (("zebra",), "single class, 'zebra'"),
        (("Cat", "cat"), "differ only in case"),
        (("val/a", "val/b", "test/a"), "no train split"),
        (("train/a", "train/b", "other/a"), "a split, or a class"),
        ((), "contains no images"),
    ],
)
def test_invalid_layout_is_rejected(tmp_path, prepare, directories, message):
    (tmp_path / "d").mkdir()
    with pytest.raises(SteadfitError, match=message):
        prepare(write_class_directories(tmp_path / "d", directories))


def test_symlinks_are_allowed_for_source_and_files_but_not_subdirectories(
    photo_directory, prepare, tmp_path
):
    (tmp_path / "link").symlink_to(photo_directory)
    external_image = save_image(tmp_path / "x.png", make_band_image(0, 70))
    (photo_directory / "cat/x.png").symlink_to(external_image)
    assert "cat/x.png" in prepare(tmp_path / "link").split_by_id
    (photo_directory / "bird").symlink_to(write_class_directories(tmp_path / "external") / "cat")
    with pytest.raises(SteadfitError, match="symlink to a directory"):
        prepare(photo_directory)


@pytest.mark.parametrize("name", ["../out.png", "/out.png", "a\\..\\..\\out.png", "C:/out.png"])
def test_archive_path_traversal_is_rejected(tmp_path, prepare, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "x")
    with pytest.raises(SteadfitError, match="outside the output directory"):
        prepare(tmp_path / "a.zip")


def test_tar_symlink_to_external_file_is_rejected(photo_directory, tmp_path, prepare):
    link = tarfile.TarInfo("cat/a.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(photo_directory / "cat/0-0.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(SteadfitError, match="Cannot unpack"):
        prepare(tmp_path / "a.tar")


def test_expansion_and_file_count_limits_are_enforced(
    photo_directory, tmp_path, prepare, monkeypatch
):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/a.png", bytes(10**6))
    monkeypatch.setattr(archives, "MIN_EXPANSION_LIMIT_BYTES", 1000)
    with pytest.raises(SteadfitError, match="expands past the limit"):
        prepare(tmp_path / "a.zip")
    monkeypatch.setattr(discovery, "MAX_FILES", 19)
    with pytest.raises(SteadfitError, match="more than the limit of 19 files"):
        prepare(photo_directory)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_truncated_archive_is_rejected(photo_directory, tmp_path, prepare, archive_format):
    path = tmp_path / shutil.make_archive(tmp_path / "a", archive_format, photo_directory)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SteadfitError, match="Cannot unpack"):
        prepare(path)


@pytest.mark.parametrize(
    ("directories", "params"),
    [
        (("a", "b"), {"label_column": "kind"}),
        (("a", "b"), {"file_column": "name"}),
        (("a", "b"), {"split_column": "subset"}),
        (("a", "b"), {"encoding": "cp1252"}),
        (("train/a", "train/b", "test/a"), {"test_fraction": 0.1}),
        (("train/a", "train/b", "val/a"), {"val_fraction": 0}),
        (("train/a", "train/b", "val/a", "test/a"), {"split_seed": 1}),
    ],
)
def test_unused_data_params_are_rejected(tmp_path, prepare, directories, params):
    with pytest.raises(SteadfitError, match=rf"data\.{next(iter(params))} does nothing"):
        prepare(write_class_directories(tmp_path / "d", directories), **params)


def test_class_count_limit_is_enforced(tmp_path, prepare):
    np.savez(tmp_path / "d.npz", x=np.zeros((10_001, 1, 1), np.uint8), y=np.arange(10_001))
    with pytest.raises(SteadfitError, match="10,001 classes, past the limit"):
        prepare(tmp_path / "d.npz", task="class")


@pytest.mark.parametrize("params", [{}, {"image_size": 4}, {"channels": 1}])
def test_extracted_small_images_match_inference_preprocessing(tmp_path, prepare, params):
    for index in range(24):
        path = tmp_path / f"d/{index % 2}/{index}.{('jpg', 'png', 'gif')[index % 3]}"
        save_image(path, make_band_image(0, index, channels=3 if index % 4 else 1))
    dataset = prepare(tmp_path / "d", **params)
    preprocessing = dataset.result.dataset.preprocessing
    for image_id, image in dataset.image_by_id.items():
        assert np.array_equal(image, preprocessing.load(tmp_path / "d" / image_id))
