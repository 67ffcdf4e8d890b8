"""A disjoint-set (union-find) structure. Importing SciPy's would add 0.3 s to each stage."""

from collections import defaultdict


class DisjointSet:
    """Subsets of `range(element_count)`, with union by size and path halving."""

    def __init__(self, element_count: int) -> None:
        self._parents = list(range(element_count))
        self._sizes = [1] * element_count

    def find_root(self, element: int) -> int:
        """Return the representative of the subset that contains `element`."""
        parents = self._parents
        while parents[element] != element:
            parents[element] = parents[parents[element]]
            element = parents[element]
        return element

    def get_subset_size(self, element: int) -> int:
        return self._sizes[self.find_root(element)]

    def merge(self, first: int, second: int) -> None:
        """Merge the subsets that contain the elements `first` and `second`."""
        if first == second:
            return
        smaller_root, larger_root = sorted(
            (self.find_root(first), self.find_root(second)), key=self._sizes.__getitem__
        )
        if smaller_root != larger_root:
            self._parents[smaller_root] = larger_root
            self._sizes[larger_root] += self._sizes[smaller_root]

    def list_subsets(self) -> list[list[int]]:
        """Return each subset as a sorted list, ordered by smallest element."""
        elements_by_root = defaultdict(list)
        for element in range(len(self._parents)):
            elements_by_root[self.find_root(element)].append(element)
        return list(elements_by_root.values())
