from collections import Counter

import numpy as np

from ray_fair.link.splits import PairSampler, split_edges
from tests.link.factories import RING_EDGES, to_unordered_pairs


def test_splits_are_disjoint():
    for seed in range(50):
        split = split_edges(RING_EDGES, 12, seed)
        val, test, train = map(
            to_unordered_pairs, (split.val.endpoints, split.test.endpoints, split.train_edges)
        )
        assert (len(val), len(test), len(train)) == (2, 4, 9)
        assert len(val | test | train) == 15
        for pairs in (split.val, split.test):
            assert to_unordered_pairs(pairs.endpoints[pairs.is_linked]) <= to_unordered_pairs(
                RING_EDGES
            )
            assert not to_unordered_pairs(pairs.endpoints[~pairs.is_linked]) & to_unordered_pairs(
                RING_EDGES
            )
        training_pairs = split.draw_pair_set("strict", seed)
        assert training_pairs.is_linked.sum() == (~training_pairs.is_linked).sum() == 9
        assert not to_unordered_pairs(training_pairs.endpoints[~training_pairs.is_linked]) & (
            val | test | train
        )
        assert all(
            len(pair) == 2 for pair in val | test | to_unordered_pairs(training_pairs.endpoints)
        )


def test_sampler_draws_allowed_pairs_uniformly():
    drawn = PairSampler(12, RING_EDGES).draw_pairs(np.random.default_rng(0), 54_000)
    counts = Counter(map(tuple, drawn.tolist()))
    assert len(counts) == 54
    assert not to_unordered_pairs(drawn) & to_unordered_pairs(RING_EDGES)
    assert 870 < min(counts.values()) < max(counts.values()) < 1130


def test_only_paper_draws_held_out_pairs_as_negatives():
    split = split_edges(RING_EDGES, 12, 1)
    held_out = to_unordered_pairs(split.val.endpoints) | to_unordered_pairs(split.test.endpoints)
    drawn = {
        protocol: to_unordered_pairs(
            split.create_negative_sampler(protocol).draw_pairs(np.random.default_rng(0), 2000)
        )
        for protocol in ("strict", "paper")
    }
    assert drawn["paper"] - drawn["strict"] == held_out
