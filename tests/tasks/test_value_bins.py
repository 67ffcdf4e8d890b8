"""The bins that group regression targets in tables and figures."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steadfit.tasks.regression import ValueBins


@given(st.lists(st.integers(1000, 1020).map(lambda n: n + 0.37), min_size=1, max_size=12))
def test_bin_name_never_reveals_the_value_of_a_single_image(values):
    rows_by_bin = ValueBins.from_values(np.array(values)).group_rows(np.array(values))
    assert sum(map(len, rows_by_bin.values())) == len(values)
    for name, rows in rows_by_bin.items():
        assert len(rows) != 1 or name == "all" or " to " in name
