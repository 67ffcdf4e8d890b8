import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from steadfit.data.duplicates.similarity import NEIGHBOR_COUNT, TREE_COUNT, find_similar_pairs
from steadfit.data.duplicates.transformed import (
    MIN_DETAIL_CORRELATION,
    compute_aligned_correlation,
    downscale_for_alignment,
    find_transformed_duplicates,
)
from steadfit.evaluation.audit import find_duplicate_pairs, run_audit
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.dataset import Split
from steadfit.formats.features import NearDuplicate
from tests.support.builders import (
    make_labeled_arrays,
    make_near_duplicate,
    make_shared_background_images,
    make_smooth_images,
)
from tests.support.results import make_results


def make_split(name, images, labels=None):
    keys = np.array([hash(image.tobytes()) for image in images]).astype(np.uint64)
    labels = np.zeros(len(images), int) if labels is None else labels
    return Split(labels, labels, keys, keys, name, images, "")


def test_finds_planted_near_duplicates_without_false_positives():
    train, test = make_smooth_images(9000, 0), make_smooth_images(500, 1)
    test[:99] = [make_near_duplicate(train[row], row % 3) for row in range(99)]
    pairs = find_duplicate_pairs([make_split("train", train), make_split("test", test)], [])
    assert all(pair.image == ("test", pair.other.row) and not pair.is_exact for pair in pairs)
    assert len(pairs) >= 97


def test_reports_leaks_and_label_conflicts_beside_duplicates_within_a_split():
    train, test = make_smooth_images(50, 0, size=64), make_smooth_images(5, 1, size=64)
    test[0] = test[1] = make_near_duplicate(train[7], 0)
    train[9] = train[8]
    pairs = find_duplicate_pairs(
        [make_split("train", train, np.arange(50)), make_split("test", test, np.full(5, 7))], []
    )
    assert {(pair.image, pair.other, pair.is_exact, pair.has_label_conflict) for pair in pairs} == {
        (("train", 9), ("train", 8), True, True),
        (("test", 1), ("test", 0), True, False),
        (("test", 0), ("train", 7), False, False),
        (("test", 1), ("train", 7), False, False),
    }


def test_each_near_duplicate_in_test_is_paired_with_its_train_image():
    train = make_smooth_images(50, 0)
    noise = np.random.default_rng(0).integers(0, 2, (20, 28, 28, 1), np.uint8)
    pairs = find_duplicate_pairs(
        [make_split("train", train), make_split("test", make_near_duplicate(train[7], 0) + noise)],
        [],
    )
    assert {pair.image.row for pair in pairs if pair.other == ("train", 7)} == set(range(20))


def test_distinct_objects_on_one_background_are_not_leaks():
    pairs = find_duplicate_pairs(
        [
            make_split("train", make_shared_background_images(40)),
            make_split("test", make_shared_background_images(20, 1)),
        ],
        [],
    )
    assert sum(pair.is_cross_split for pair in pairs) <= 2


def test_pair_count_is_linear_when_all_images_are_similar():
    images = make_smooth_images(1, 0, 16) // 2 + np.random.default_rng(0).integers(
        0, 3, (3000, 16, 16, 1), "u1"
    )
    pairs = find_similar_pairs([image.tobytes() for image in images], 0.99)
    assert 1500 <= len(pairs.higher_index) <= 3000 * TREE_COUNT * NEIGHBOR_COUNT


def test_label_issues_are_sorted_by_label_error_score(prepared_dataset):
    splits = list(prepared_dataset.splits.values())
    logits = {item.name: 4 * np.eye(3, dtype=np.float32)[item.labels] for item in splits}
    for name, row, strength in (("train", 3, 5), ("test", 1, 9), ("val", 2, 7)):
        logits[name][row, (prepared_dataset.splits[name].labels[row] + 1) % 3] = strength
    results = EvaluationResults.from_logits(
        prepared_dataset.directory, splits, logits, {"temperature": 1}
    )
    findings = run_audit(results, [])
    assert [item.image for item in findings.label_issues] == [("test", 1), ("val", 2)]
    assert findings.label_issues[0].suggested_label == str(
        (prepared_dataset.splits["test"].labels[1] + 1) % 3
    )
    rows = [row for row in findings.build_audit_rows(results) if row[2] == "label"]
    assert findings.compute_metrics(results)["labels_to_check"] == len(rows) == 2
    assert rows[0][-1] == prepared_dataset.label_by_id[rows[0][0]]


@pytest.mark.parametrize(
    ("classes", "compute_logits"),
    [
        (26, lambda labels: np.zeros((len(labels), 26))),
        (3, lambda labels: 9 * np.eye(3)[(labels + (np.arange(len(labels)) % 5 > 0)) % 3]),
        (2, lambda labels: 9 * np.eye(2)[0 * labels]),
    ],
    ids=["untrained", "below chance", "constant"],
)
def test_weak_model_reports_no_label_issues(tmp_path, prepare, classes, compute_logits):
    images, labels = make_labeled_arrays(624, classes)
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    dataset = prepare(tmp_path / "d.npz")
    logits = {name: compute_logits(split.labels) for name, split in dataset.splits.items()}
    results = EvaluationResults.from_logits(
        dataset.directory, list(dataset.splits.values()), logits, {"temperature": 1}
    )
    findings = run_audit(results, [])
    assert (findings.compute_metrics(results)["labels_to_check"], findings.label_issues) == (0, [])


@pytest.mark.parametrize(("missed_count", "expected_count"), [(100, 0), (30, 0), (8, 8)])
def test_class_with_low_recall_is_not_checked(tmp_path, prepare, missed_count, expected_count):
    images, labels = make_labeled_arrays(600, 6)
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    dataset = prepare(tmp_path / "d.npz")
    predictions = np.concatenate([split.labels for split in dataset.splits.values()])
    predictions[np.flatnonzero(predictions == 0)[:missed_count]] = 1
    chunks = np.split(
        9 * np.eye(6)[predictions], np.cumsum(list(map(len, dataset.splits.values())))
    )
    logits = dict(zip(dataset.splits, chunks, strict=False))
    results = EvaluationResults.from_logits(
        dataset.directory, list(dataset.splits.values()), logits, {"temperature": 1}
    )
    findings = run_audit(results, [])
    assert len(findings.label_issues) == expected_count
    assert findings.unchecked_classes == ([] if expected_count else ["0"])


def test_miss_cost_does_not_change_label_issues(prepared_dataset):
    results = make_results(prepared_dataset, error_rates={"crossval": 0.02})
    default, with_costs = (
        run_audit(item, []) for item in (results, results.apply_costs({"0": 500}))
    )
    assert default.label_issues and default.label_issues == with_costs.label_issues


def test_primary_result_excludes_leaked_test_images(prepared_dataset):
    results = make_results(prepared_dataset, None, {"test": -0.5})
    test_offset = len(prepared_dataset.splits["train"]) + len(prepared_dataset.splits["val"])
    primary_result = run_audit(
        results, [NearDuplicate(test_offset + row, row, 0.99) for row in range(10)]
    ).get_leak_free_primary_result(results)
    assert primary_result.scores.images == len(prepared_dataset.splits["test"]) - 10
    assert primary_result.scores.accuracy < results.primary_result.scores.accuracy - 0.1


def make_photo(seed, detail_seed):
    """Return a smooth scene with fine noise, which differs for each `detail_seed`."""
    noise = np.random.default_rng(detail_seed).integers(0, 60, (48, 48), np.uint8)
    detail = np.asarray(Image.fromarray(noise).resize((128, 128)))
    return (make_smooth_images(1, seed, 128)[0, ..., 0] * 0.75 + detail).astype(np.uint8)


@given(st.integers(0, 999), st.tuples(*[st.integers(2, 12)] * 4), st.booleans(), st.booleans())
def test_mirrored_or_cropped_duplicate_correlates_and_a_second_shot_does_not(
    seed, border, mirror, swap
):
    def compute_correlation(other):
        other = ImageOps.crop(Image.fromarray(other), border).resize((128, 128))
        pair = [Image.fromarray(make_photo(seed, 0)), ImageOps.mirror(other) if mirror else other]
        return compute_aligned_correlation(
            *map(downscale_for_alignment, pair[:: -1 if swap else 1])
        )

    assert (
        compute_correlation(make_photo(seed, 0))
        >= MIN_DETAIL_CORRELATION
        > compute_correlation(make_photo(seed, 1))
    )


def test_candidates_from_features_are_verified_on_pixels():
    train = np.stack([make_photo(n, n) for n in range(40)])[..., None]
    test = np.stack(
        [train[3, :, ::-1], make_photo(4, 99)[..., None], make_photo(50, 50)[..., None]]
    )
    features = np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)
    duplicates = find_transformed_duplicates(
        [train, train[:0], test], [features, features[:0], features[3:6] + 0.1]
    )
    assert [[pair[:2] for pair in item] for item in duplicates] == [[], [], [(40, 3)]]
    pairs = find_duplicate_pairs(
        [make_split("train", train), make_split("test", test)], duplicates[2]
    )
    assert [(pair.image, pair.other) for pair in pairs] == [(("test", 0), ("train", 3))]


def test_harder_test_split_yields_no_label_issues(prepared_dataset):
    results = make_results(prepared_dataset, error_rates={"test": 0.6})
    assert run_audit(results, []).label_issues == []
