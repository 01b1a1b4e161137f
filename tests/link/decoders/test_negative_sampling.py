"""Seeded property tests of the negatives that are drawn on the device."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.stats import chisquare, kstest

from ray_fair.link.decoders import negative_sampling
from ray_fair.link.decoders.negative_sampling import NegativeSampler
from ray_fair.link.splits import split_edges
from ray_fair.nn.backend import Backend
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.random import RunGenerators
from tests.link.decoders.factories import get_pairs
from tests.link.factories import (
    DEVICES,
    RING_EDGES,
    to_unordered_pairs,
)


def draw_negatives(node_count, excluded, seeds, pair_count, device="cpu"):
    """Return (runs, `pair_count`, 2) pairs in each run's node indices, the lower node first."""
    backend, empty = Backend(device), sparse.csr_array((node_count, node_count))
    graph = GraphInput(empty, empty, np.zeros(node_count), backend)
    nodes = NodeSet([graph] * len(seeds), [graph.all_nodes] * len(seeds))
    pairs = get_pairs(
        NegativeSampler(excluded, nodes).draw_pairs(RunGenerators(seeds, backend), pair_count)
    )
    assert (np.diff(pairs[:, 0]) >= 0).all()
    offsets = nodes.size * np.arange(len(seeds))[:, None, None]
    return pairs.reshape(len(seeds), pair_count, 2)[..., ::-1] - offsets


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(20))
def test_draws_the_allowed_pairs_uniformly_in_any_batch(seed, device):
    rng = np.random.default_rng(seed)
    node_count = int(rng.integers(3, 25))
    all_pairs = np.column_stack(np.triu_indices(node_count, 1))
    excluded_count = int(rng.integers(1, len(all_pairs) - 1))
    excluded = [rng.permutation(all_pairs)[:excluded_count] for _ in range(3)]
    seeds, pair_count = rng.integers(2**62, size=3).tolist(), 50 * len(all_pairs)
    batch = draw_negatives(node_count, excluded, seeds, pair_count, device)
    for pairs, run_excluded, run_seed in zip(batch, excluded, seeds, strict=True):
        distinct, counts = np.unique(pairs, axis=0, return_counts=True)
        assert to_unordered_pairs(distinct) == to_unordered_pairs(all_pairs) - to_unordered_pairs(
            run_excluded
        )
        assert chisquare(counts).pvalue > 1e-4
        (single_run_pairs,) = draw_negatives(
            node_count, [run_excluded], [run_seed], pair_count, device
        )
        np.testing.assert_array_equal(pairs, single_run_pairs)


def test_draws_of_one_epoch_are_independent():
    allowed = np.array([[0, 1], [1, 2], [2, 3]])
    excluded = np.array([[0, 2], [0, 3], [1, 3]])
    pairs = draw_negatives(4, [excluded] * 4500, list(range(4500)), 2)
    assert to_unordered_pairs(pairs.reshape(-1, 2)) == to_unordered_pairs(allowed)
    _, counts = np.unique(pairs[..., 0], axis=0, return_counts=True)
    # The sorted outcomes 00, 01, 02, 11, 12 and 22.
    assert chisquare(counts, 500 * np.array([1, 2, 2, 1, 2, 1])).pvalue > 1e-3


def test_endpoints_are_uniform_on_a_large_graph():
    (pairs,) = draw_negatives(1_000_000, [RING_EDGES], [0], 50_000)
    assert (pairs[:, 0] < pairs[:, 1]).all()
    assert kstest(pairs.ravel() / 1_000_000, "uniform").pvalue > 1e-3
    assert chisquare(np.bincount(pairs[:, 0] % 64)).pvalue > 1e-3


def test_first_and_last_pair_of_each_row_are_exact(monkeypatch):
    upper = np.arange(2, 1_000_000).repeat(2)
    lower = (upper - 1) * (np.arange(len(upper)) % 2)
    ranks = torch.tensor(upper * (upper - 1) // 2 + lower - 1)[None]
    monkeypatch.setattr(negative_sampling, "_draw_sorted_integers", lambda *arguments: ranks)
    (pairs,) = draw_negatives(1_000_000, [np.array([[0, 1]])], [0], len(upper))
    np.testing.assert_array_equal(pairs, np.column_stack([lower, upper]))


def test_only_paper_draws_held_out_pairs():
    split = split_edges(RING_EDGES, 12, 1)
    strict, paper = (
        to_unordered_pairs(draw_negatives(12, [split.get_excluded_pairs(protocol)], [0], 2000)[0])
        for protocol in ("strict", "paper")
    )
    assert paper - strict == to_unordered_pairs(split.val.endpoints) | to_unordered_pairs(
        split.test.endpoints
    )
    assert not paper & to_unordered_pairs(split.train_edges)
