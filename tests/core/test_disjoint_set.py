"""Union-find results, compared with SciPy's implementation."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy

from steadfit.core.disjoint_set import DisjointSet
from steadfit.data.duplicates.near import find_connected_components
from steadfit.data.duplicates.similarity import SimilarPairs


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_subsets_and_connected_components_match_scipy(edges):
    disjoint_set, reference = DisjointSet(30), hierarchy.DisjointSet(range(30))
    for edge in edges:
        disjoint_set.merge(*edge)
        reference.merge(*edge)
    expected_subsets = sorted(map(sorted, reference.subsets()))
    assert disjoint_set.list_subsets() == expected_subsets
    for element in range(30):
        assert disjoint_set.get_subset_size(element) == reference.subset_size(element)

    endpoints = np.array(edges, int).reshape(-1, 2).T
    components = find_connected_components(SimilarPairs(*endpoints, *endpoints), 30)
    assert components == [tuple(subset) for subset in expected_subsets if len(subset) > 1]
