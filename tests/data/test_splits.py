"""Grouping of duplicates, and the assignment of groups to splits."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from steadfit.core.params import DataParams
from steadfit.data.groups import compute_group_ids
from steadfit.data.manifest import Sample
from steadfit.data.scan import ImageInfo
from steadfit.data.splits import generate_splits
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import (
    make_band_image,
    make_near_duplicate,
    make_shared_background_images,
    make_smooth_images,
    save_image,
    write_class_directories,
)

# Each row is (content hash, label, data.group value).
ROWS = st.lists(
    st.tuples(st.integers(0, 60), st.sampled_from("abc"), st.none() | st.sampled_from("pqrstuvw")),
    min_size=1,
    max_size=80,
)


def split_rows(rows, **params):
    """Return the split of each of `rows`, which have the format of `ROWS`."""
    scanned_samples = [
        (
            Sample(str(index), (label,), "", None, group),
            ImageInfo(content_hash, 1, 1, False, bytes(1), None),
        )
        for index, (content_hash, label, group) in enumerate(rows)
    ]
    strata = [ord(label[0]) for _, label, _ in rows]
    group_ids = compute_group_ids(scanned_samples, strata)
    memberships = [[stratum] for stratum in strata]
    return generate_splits(
        [None] * len(rows), group_ids, memberships, DataParams(test_fraction=0.1, **params)
    )


def make_two_class_rows(row_count):
    return [(index, "ab"[index % 2], None) for index in range(row_count)]


@pytest.fixture
def split_arrays(tmp_path, prepare):
    """A function that runs extract on arrays, and returns the split of each image."""

    def split_arrays(images, labels):
        np.savez(tmp_path / "d.npz", x=images, y=labels)
        split_by_id = prepare(tmp_path / "d.npz", test_fraction=0.1).split_by_id
        return np.array([split_by_id[f"all/{row}"] for row in range(len(labels))])

    return split_arrays


@given(ROWS, st.integers(0, 9))
def test_duplicates_and_groups_stay_in_one_split_and_train_has_every_class(rows, seed):
    splits = split_rows(rows, split_seed=seed)
    first_splits = {}
    for (content_hash, _, group), split in zip(rows, splits, strict=True):
        assert first_splits.setdefault(content_hash, split) == split
        assert group is None or first_splits.setdefault(group, split) == split
    labels = [label for _, label, _ in rows]
    train_labels = {label for label, split in zip(labels, splits, strict=True) if split == "train"}
    assert train_labels == set(labels)


@given(ROWS)
def test_splits_do_not_depend_on_image_order(rows):
    assert split_rows(rows[::-1]) == split_rows(rows)[::-1]


@given(st.integers(0, 99), st.integers(1, 500))
def test_adding_images_preserves_existing_splits(seed, added_count):
    rows = make_two_class_rows(400 + added_count)
    assert split_rows(rows, split_seed=seed)[:400] == split_rows(rows[:400], split_seed=seed)


def test_splits_follow_fractions_and_seed():
    rows = [(index, "a", None) for index in range(20_000)]
    splits = split_rows(rows, val_fraction=0.2)
    assert splits.count("val") == pytest.approx(4000, rel=0.05)
    assert splits.count("test") == pytest.approx(2000, rel=0.07)
    assert splits != split_rows(rows, val_fraction=0.2, split_seed=1)
    assert "val" not in split_rows(rows, val_fraction=0)


def test_class_with_three_images_is_in_every_split():
    rows = [(index, "rare" if index < 3 else "a", None) for index in range(100)]
    assert sorted(split_rows(rows)[:3]) == ["test", "train", "val"]


def test_duplicates_match_across_file_name_format_and_metadata(tmp_path, prepare):
    root = write_class_directories(tmp_path / "d", images_per_class=20)
    exif = Image.Exif()
    exif[0x010E] = "a caption"
    for seed in range(20):
        shutil.copy(root / f"cat/0-{seed}.png", root / f"cat/copy{seed}.png")
        save_image(root / f"cat/copy{seed}.bmp", make_band_image(0, seed).repeat(3, 2))
        save_image(root / f"dog/{seed}.jpg", make_band_image(1, 50 + seed))
        save_image(root / f"dog/{seed}-captioned.jpg", make_band_image(1, 50 + seed), exif=exif)
    split_by_id = prepare(root, val_fraction=0.3, test_fraction=0.3).split_by_id
    for seed in range(20):
        assert split_by_id[f"cat/0-{seed}.png"] == split_by_id[f"cat/copy{seed}.png"]
        assert split_by_id[f"cat/0-{seed}.png"] == split_by_id[f"cat/copy{seed}.bmp"]
        assert split_by_id[f"dog/{seed}.jpg"] == split_by_id[f"dog/{seed}-captioned.jpg"]


def test_group_pattern_groups_by_path(tmp_path, prepare):
    root = write_class_directories(tmp_path / "d", images_per_class=30)
    split_by_id = prepare(root, group=r"-(\d+)\.png").split_by_id
    for index in range(30):
        assert split_by_id[f"cat/0-{index}.png"] == split_by_id[f"dog/1-{index}.png"]
    with pytest.raises(SteadfitError, match="does not match 60 images"):
        prepare(root, group="patient")


def test_near_duplicate_files_stay_in_one_split(tmp_path, prepare):
    for index, image in enumerate(make_smooth_images(60, 0, size=64)):
        directory = tmp_path / f"d/{index % 2}"
        save_image(directory / f"{index}-a.png", image)
        save_image(directory / f"{index}-b.jpg", image, quality=60)
        save_image(directory / f"{index}-c.png", (image * 1.25).clip(0, 255).astype(np.uint8))
        resized_image = Image.fromarray(image[..., 0]).resize((40, 40)).convert("RGB")
        resized_image.save(directory / f"{index}-d.webp")
    split_by_id = prepare(tmp_path / "d", val_fraction=0.3, test_fraction=0.3).split_by_id
    assignments = {(sample_id.partition("-")[0], split) for sample_id, split in split_by_id.items()}
    assert len(assignments) == 60
    assert min(Counter(split_by_id.values()).values()) >= 24


def test_shared_background_does_not_group_images_but_brightness_change_does(split_arrays):
    images = make_shared_background_images(300)
    darker_images = (images * 0.8).astype(np.uint8)
    splits = split_arrays(np.concatenate([images, darker_images]), np.arange(600) % 2)
    assert (splits[:300] == splits[300:]).all()
    assert all(30 <= (splits == split).sum() <= 100 for split in ("val", "test"))


def test_class_of_nearly_identical_images_is_still_split(split_arrays):
    noise = np.random.default_rng(0).integers(0, 3, (200, 28, 28, 1), np.uint8)
    images = np.tile(make_smooth_images(2, 0) // 2, (100, 1, 1, 1)) + noise
    splits = split_arrays(images, np.arange(200) % 2)
    assert all(10 <= (splits == split).sum() <= 35 for split in ("val", "test"))


@pytest.mark.parametrize("seed", range(12))
def test_oversized_group_stays_in_train(seed):
    rows = make_two_class_rows(100) + [(100, "a", None)] * 1000
    splits = split_rows(rows, split_seed=seed)
    assert set(splits[100:]) == {"train"}
    assert splits[:100] == split_rows(rows[:100], split_seed=seed)


def test_adding_similar_images_reassigns_few_images(split_arrays):
    originals = make_smooth_images(300, 0, size=64)
    near_duplicates = [
        make_near_duplicate(image, index % 3) for index, image in enumerate(originals[:100])
    ]
    images = np.concatenate([originals, near_duplicates, make_shared_background_images(600)])
    order = np.random.default_rng(0).permutation(1000)
    splits_before = split_arrays(images[order[:900]], order[:900] % 2)
    splits_after = split_arrays(images[order], order % 2)
    assert (splits_before != splits_after[:900]).mean() < 0.02


def test_source_test_split_does_not_affect_train_or_val(tmp_path, prepare):
    def read_train_and_val_files(dataset):
        names = "train.npy", "train.index.npz", "val.npy", "val.index.npz", "dataset.json"
        return [(dataset.directory / name).read_bytes() for name in names]

    for index, image in enumerate(make_smooth_images(44, 0)):
        split = "train" if index < 40 else "test"
        save_image(tmp_path / f"d/{split}/{index % 2}/{index}.png", image)
    original = prepare(tmp_path / "d")
    for index, (sample_id, image) in enumerate(original.image_by_id.items()):
        if original.split_by_id[sample_id] == "val":
            save_image(tmp_path / f"d/test/0/copy{index}.png", image)
            save_image(tmp_path / f"d/test/0/near{index}.png", make_near_duplicate(image, 1))
    assert read_train_and_val_files(prepare(tmp_path / "d")) == read_train_and_val_files(original)


def test_near_duplicate_of_source_val_image_is_never_in_test(tmp_path, prepare):
    for index, image in enumerate(make_smooth_images(60, 0)):
        save_image(tmp_path / f"d/train/{index % 2}/{index}.png", image)
        if index < 40:
            save_image(tmp_path / f"d/val/{index % 2}/{index}.png", make_near_duplicate(image, 1))
    split_by_id = prepare(tmp_path / "d", test_fraction=0.4).split_by_id
    assert {split_by_id[f"train/{index % 2}/{index}.png"] for index in range(40)} == {"train"}


@pytest.mark.parametrize(
    ("image_count", "test_fraction", "has_test"),
    [(999, "auto", False), (1000, "auto", True), (40, 0.2, True), (2000, 0, False)],
)
def test_auto_generates_test_split_only_for_large_datasets(image_count, test_fraction, has_test):
    memberships = [[index % 4] for index in range(image_count)]
    params = DataParams(test_fraction=test_fraction)
    splits = generate_splits([None] * image_count, range(image_count), memberships, params)
    assert ("test" in splits) == has_test


@pytest.mark.parametrize(("class_size", "is_in_test"), [(19, False), (20, True)])
def test_rare_class_is_excluded_from_auto_test_split(class_size, is_in_test):
    memberships = [[0]] * class_size + [[1]] * 1500
    image_count = len(memberships)
    splits = generate_splits([None] * image_count, range(image_count), memberships, DataParams())
    assert ("test" in splits[:class_size]) == is_in_test


@pytest.mark.parametrize(
    ("column", "is_suggested"), [("PatientID", True), ("part no", True), ("weight", False)]
)
def test_likely_group_column_is_suggested(source, column, is_suggested):
    images = source.write_images("{}.png", 24)
    rows = (f"{image},{index % 2},p{index // 4}" for index, image in enumerate(images))
    source.write_lines("t.csv", f"file,label,{column}", *rows)
    summary = source.run_extract().result.format_summary()
    grouped_datasets = list(source.apply_suggested_overrides(summary).values())
    assert len(grouped_datasets) == is_suggested
    for dataset in grouped_datasets:
        assert dataset.result.dataset.grouped
        assert "data.group" not in dataset.result.format_summary()
