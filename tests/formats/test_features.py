"""Merging the groups of near duplicates."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steadfit.formats.dataset import Split
from steadfit.formats.features import NearDuplicate, merge_near_duplicate_groups

ROWS_BY_SPLIT = {"train": range(60), "val": range(60, 70), "test": range(70, 100)}


def compute_group_ids(row_pairs):
    """Start with one group per row, merge `row_pairs`, and return the group id of every row."""
    splits = [
        Split(*[np.array(rows, np.uint64)] * 4, name, None, "")
        for name, rows in ROWS_BY_SPLIT.items()
    ]
    near_duplicates = [NearDuplicate(max(pair), min(pair), 1.0) for pair in row_pairs]
    merged_splits = merge_near_duplicate_groups(splits, near_duplicates)
    return np.concatenate([split.group_ids for split in merged_splits])


def test_near_duplicates_merge_transitively_across_train_and_val():
    group_ids = compute_group_ids([(3, 9), (9, 65), (80, 81)])
    assert group_ids[3] == group_ids[9] == group_ids[65] and group_ids[80] == group_ids[81]
    assert len(set(group_ids)) == 97


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=150))
def test_train_and_val_groups_fit_in_one_fold_and_are_independent_of_test(row_pairs):
    group_ids = compute_group_ids(row_pairs)[:70]
    assert np.unique(group_ids, return_counts=True)[1].max() <= 14
    train_val_pairs = [pair for pair in row_pairs if max(pair) < 70]
    assert (group_ids == compute_group_ids(train_val_pairs)[:70]).all()
