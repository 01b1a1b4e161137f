"""Splits a graph's edges for link prediction, and samples negative pairs."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import create_rng
from ray_fair.core.stages import StageOutput


@dataclass(frozen=True, eq=False)
class LabeledPairs:
    """Node pairs, each labeled as an edge or a non-edge."""

    endpoints: np.ndarray
    """Node indices of shape (pairs, 2), with the lower index first."""
    is_linked: np.ndarray
    """Shape (pairs,): true for an edge."""

    @classmethod
    def from_edges(cls, edges: np.ndarray, non_edges: np.ndarray) -> LabeledPairs:
        endpoints = np.concatenate([edges, non_edges])
        return cls(endpoints, np.arange(len(endpoints)) < len(edges))

    def get_type_masks(self, sensitive: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask for each of `positive_intra`, `positive_inter` and their negative types.

        A pair with an endpoint of unknown group (−1 in `sensitive`) is in no mask.
        """
        groups = sensitive[self.endpoints]
        is_known, is_intra = groups.min(axis=1) >= 0, groups[:, 0] == groups[:, 1]
        return {
            f"{label}_{relation}": is_known & has_label & has_relation
            for label, has_label in (("positive", self.is_linked), ("negative", ~self.is_linked))
            for relation, has_relation in (("intra", is_intra), ("inter", ~is_intra))
        }

    def count_pair_types(self, sensitive: np.ndarray) -> dict[str, int]:
        """Return the number of pairs of each type, by metric name."""
        masks = self.get_type_masks(sensitive)
        return {f"pairs_{name}": int(mask.sum()) for name, mask in masks.items()}


class PairSampler:
    """Draws unordered pairs of distinct nodes uniformly, outside `excluded_pairs`.

    The pair u < v has the key u × `node_count` + v.
    """

    def __init__(self, node_count: int, excluded_pairs: np.ndarray) -> None:
        self._node_count = node_count
        keys = excluded_pairs[:, 0] * node_count + excluded_pairs[:, 1]
        # The sentinel matches no pair, and keeps every binary search inside the array.
        self._excluded_keys = np.append(np.sort(keys), node_count**2)
        # A Bloom filter on the low bits of a key avoids the search for most draws.
        self._filter_mask = (1 << (16 * len(self._excluded_keys)).bit_length()) - 1
        self._filter = np.zeros(self._filter_mask + 1, dtype=bool)
        self._filter[self._excluded_keys & self._filter_mask] = True

    def draw_pairs(self, rng: np.random.Generator, pair_count: int) -> np.ndarray:
        """Return `pair_count` pairs, drawn with replacement."""
        return self._decode_keys(self._draw_keys(rng, pair_count))

    def draw_distinct_pairs(self, rng: np.random.Generator, pair_count: int) -> np.ndarray:
        keys = np.empty(0, dtype=np.int64)
        while len(keys) < pair_count:
            keys = _remove_duplicates(np.concatenate([keys, self._draw_keys(rng, pair_count)]))
        return self._decode_keys(keys[:pair_count])

    def filter_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return the distinct allowed pairs among `pairs`, in their original order."""
        return self._decode_keys(_remove_duplicates(self._encode_allowed_pairs(*pairs.T)))

    def _draw_keys(self, rng: np.random.Generator, pair_count: int) -> np.ndarray:
        keys = np.empty(0, dtype=np.int64)
        while len(keys) < pair_count:
            first, second = rng.integers(
                self._node_count, size=(2, pair_count + pair_count // 32 + 16)
            )
            keys = np.concatenate([keys, self._encode_allowed_pairs(first, second)])
        return keys[:pair_count]

    def _encode_allowed_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        keys = np.minimum(first, second) * self._node_count + np.maximum(first, second)
        is_allowed = first != second
        candidates = np.flatnonzero(self._filter[keys & self._filter_mask])
        nearest = self._excluded_keys[np.searchsorted(self._excluded_keys, keys[candidates])]
        is_allowed[candidates] &= nearest != keys[candidates]
        return keys[is_allowed]

    def _decode_keys(self, keys: np.ndarray) -> np.ndarray:
        return np.column_stack(np.divmod(keys, self._node_count))


def _remove_duplicates(keys: np.ndarray) -> np.ndarray:
    """Keep the first occurrence of each key."""
    return keys[np.sort(np.unique(keys, return_index=True)[1])]


def add_reverse_edges(edges: np.ndarray) -> np.ndarray:
    """Return `edges` (edges, 2) followed by their reverses."""
    return np.concatenate([edges, edges[:, ::-1]])


def create_adjacency(edges: np.ndarray, node_count: int) -> sparse.csr_array:
    """Return the symmetric adjacency matrix of the undirected `edges` (edges, 2)."""
    rows, columns = add_reverse_edges(edges).T
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(node_count, node_count))


@dataclass(frozen=True, kw_only=True, eq=False)
class LinkSplit:
    """The training edges of a graph, and its validation and test pairs."""

    node_count: int
    train_edges: np.ndarray
    val: LabeledPairs
    test: LabeledPairs

    def get_excluded_pairs(self, protocol: Protocol) -> np.ndarray:
        """Return the pairs that are never training negatives. `paper` allows held-out pairs."""
        held_out = [self.val.endpoints, self.test.endpoints] if protocol == "strict" else []
        return np.concatenate([self.train_edges, *held_out])

    def create_negative_sampler(self, protocol: Protocol) -> PairSampler:
        return PairSampler(self.node_count, self.get_excluded_pairs(protocol))

    def draw_pair_set(self, protocol: Protocol, seed: int) -> LabeledPairs:
        """Return what language models train on: the training edges and as many negatives."""
        sampler = self.create_negative_sampler(protocol)
        negatives = sampler.draw_pairs(create_rng(seed, "pair_set"), len(self.train_edges))
        return LabeledPairs.from_edges(self.train_edges, negatives)


def split_edges(edges: np.ndarray, node_count: int, seed: int) -> LinkSplit:
    """Hold out 10% of `edges` for validation and 20% for testing, with as many non-edges."""
    val_count, test_count = len(edges) // 10, len(edges) // 5
    held_out_count = val_count + test_count
    shuffled = create_rng(seed, "link_split").permutation(edges)
    sampler = PairSampler(node_count, edges)
    non_edges = sampler.draw_distinct_pairs(create_rng(seed, "non_edges"), held_out_count)
    return LinkSplit(
        node_count=node_count,
        train_edges=shuffled[held_out_count:],
        val=LabeledPairs.from_edges(shuffled[:val_count], non_edges[:val_count]),
        test=LabeledPairs.from_edges(shuffled[val_count:held_out_count], non_edges[val_count:]),
    )


@lru_cache(maxsize=2)
def get_link_split(data: StageOutput, seed: int) -> LinkSplit:
    """Return the split of the graph in `data`, the output of a dataset stage."""
    return split_edges(data.arrays["edges"], len(data.arrays["sensitive"]), seed)
