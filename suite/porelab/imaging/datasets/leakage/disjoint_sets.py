"""Union-find over the indices of images."""

from collections.abc import Hashable, Iterable, Sequence


class DisjointSets:
    """A partition of `range(size)`. The root of a set is its lowest index."""

    def __init__(self, size: int, edges: Iterable[tuple[int, int]] = ()) -> None:
        self._parents = list(range(size))
        for first, second in edges:
            self.merge_sets(first, second)

    def find_root(self, index: int) -> int:
        """Return the lowest index in the set of `index`."""
        parents = self._parents
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def merge_sets(self, first: int, second: int) -> bool:
        """Merge the sets of `first` and `second`, and return whether they were different."""
        lower_root, higher_root = sorted((self.find_root(first), self.find_root(second)))
        self._parents[higher_root] = lower_root
        return lower_root != higher_root


def pair_equal_keys(keys: Sequence[Hashable | None]) -> list[tuple[int, int]]:
    """Return (index of the first occurrence, index) for each repetition in `keys`. None equals nothing."""
    first_indices: dict[Hashable, int] = {}
    edges = [(first_indices.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
    return [(first, second) for first, second in edges if first != second]
