"""A sum tree with vectorized updates and searches."""

import numpy as np


class SumTree:
    """A binary tree of nonnegative leaves, in which each node is the sum of its children. Grows on demand."""

    def __init__(self) -> None:
        self._capacity = 1
        self._nodes = np.zeros(2)  # The root is at 1, and the children of node i are at 2i and 2i + 1.

    def __getitem__(self, leaf_indices: np.ndarray) -> np.ndarray:
        return self._nodes[self._capacity + leaf_indices]

    @property
    def total(self) -> float:
        """The sum of all leaves."""
        return float(self._nodes[1])

    def set_values(self, leaf_indices: np.ndarray, values: np.ndarray | float) -> None:
        """Sets the leaves at `leaf_indices`. Sums are recomputed, so rounding errors do not accumulate."""
        if (required_capacity := int(leaf_indices.max(initial=0)) + 1) > self._capacity:
            old_leaves = self._nodes[self._capacity :]
            self._capacity = 1 << (required_capacity - 1).bit_length()
            self._nodes = np.zeros(2 * self._capacity)
            self.set_values(np.arange(len(old_leaves)), old_leaves)
        nodes = self._capacity + leaf_indices
        self._nodes[nodes] = values
        for _ in range(self._capacity.bit_length() - 1):
            nodes = nodes // 2
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find_indices(self, targets: np.ndarray) -> np.ndarray:
        """Returns, for each of `targets` below `total`, the first leaf whose cumulative sum exceeds it.

        A leaf with value 0 is never returned.
        """
        nodes = np.ones(len(targets), np.int64)
        for _ in range(self._capacity.bit_length() - 1):
            nodes *= 2
            left_sums = self._nodes[nodes]
            is_right = (targets >= left_sums) & (self._nodes[nodes + 1] > 0)
            targets = targets - left_sums * is_right
            nodes += is_right
        return nodes - self._capacity
