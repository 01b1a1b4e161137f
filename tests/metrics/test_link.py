import math
from collections import defaultdict

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist
from scipy.special import expit, logit

from ray_fair.metrics.link import (
    compute_embedding_distances,
    compute_link_metrics,
    select_threshold,
)

# Group of u, group of v, label, probability.
MIXED_PAIRS = [
    *[(0, 0, 1, 0.9), (0, 0, 1, 0.8), (0, 0, 0, 0.6), (1, 1, 1, 0.7), (1, 1, 1, 0.4)],
    *[(1, 1, 0, 0.3), (0, 1, 1, 0.6), (1, 0, 1, 0.45), (0, 1, 1, 0.2), (0, 1, 0, 0.55)],
    *[(1, 0, 0, 0.1), (0, 1, 0, 0.2)],
]
PAIRS_WITHOUT_INTER_EDGE = [
    (0, 0, 1, 0.9),
    (0, 0, 0, 0.1),
    (1, 1, 1, 0.9),
    (1, 1, 0, 0.1),
    (0, 1, 0, 0.1),
]
GAP_NAMES = [f"{kind}_{grouping}" for grouping in "mgs" for kind in ("dp", "eo")]


def to_columns(rows):
    table = np.array(rows)
    return logit(table[:, 3]), table[:, 2] == 1, table[:, :2].astype(int)


def sample_pairs(seed):
    rng = np.random.default_rng(seed)
    pair_count, group_count = rng.integers(2, 80), rng.integers(1, 6)
    endpoint_groups = rng.integers(group_count, size=(pair_count, 2))
    return rng.normal(size=pair_count).round(1), rng.random(pair_count) < 0.5, endpoint_groups


def compute_reference_gaps(logits, is_linked, endpoint_groups, protocol):
    def compute_gap(groups, labels):
        predictions = [
            [prediction for label, prediction in group if label in labels] for group in groups
        ]
        rates = [
            np.mean(group_predictions) if group_predictions else 0
            for group_predictions in predictions
            if group_predictions or protocol == "paper"
        ]
        return max(rates) - min(rates) if len(rates) > 1 else math.nan

    gaps = {}
    memberships = {
        "m": lambda a, b: [a == b],
        "g": lambda a, b: [a, b],
        "s": lambda a, b: [frozenset((a, b))],
    }
    for grouping, get_memberships in memberships.items():
        groups = defaultdict(list)
        for score, label, pair in zip(logits, is_linked, endpoint_groups, strict=True):
            for group in get_memberships(*pair):
                groups[group].append((label, score >= 0))
        gaps[f"dp_{grouping}"] = compute_gap(groups.values(), (0, 1))
        gaps[f"eo_{grouping}"] = np.max([compute_gap(groups.values(), [label]) for label in (0, 1)])
    return gaps


@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_link_metrics_equal_known_values(protocol):
    metrics, notes = compute_link_metrics(*to_columns(MIXED_PAIRS), 0.0, protocol)
    expected = dict(zip(GAP_NAMES, [1 / 3, 5 / 12, 1 / 3, 2 / 5, 2 / 3, 1], strict=True))
    expected |= {"auc": 27 / 35, "accuracy": 7 / 12, "threshold": 0.5, "positive_rate": 0.5}
    assert metrics == pytest.approx(expected | {"dp_m_labels": 1 / 6, "smallest_cell": 1})
    assert not notes


def test_selects_lowest_threshold_with_max_accuracy():
    logits, is_linked, endpoint_groups = to_columns(MIXED_PAIRS)
    for protocol, candidate, correct_count in (("strict", 0.4, 9), ("paper", 0.45, 8)):
        threshold = select_threshold(logits, is_linked, protocol)
        assert expit(threshold) == pytest.approx(candidate)
        assert (
            compute_link_metrics(logits, is_linked, endpoint_groups, threshold, protocol)[0][
                "accuracy"
            ]
            == correct_count / 12
        )


def test_undefined_rate_is_skipped_under_strict_and_zero_under_paper():
    strict, notes = compute_link_metrics(*to_columns(PAIRS_WITHOUT_INTER_EDGE), 0.0, "strict")
    paper, _ = compute_link_metrics(*to_columns(PAIRS_WITHOUT_INTER_EDGE), 0.0, "paper")
    shared = {"auc": 1, "accuracy": 1, "dp_m": 0.5, "dp_s": 0.5, "dp_g": 0, "eo_g": 0}
    assert shared.items() <= strict.items()
    assert shared.items() <= paper.items()
    assert math.isnan(strict["eo_m"])
    assert (strict["eo_s"], paper["eo_m"], paper["eo_s"]) == (0, 1, 1)
    assert notes.keys() == {"eo_m", "eo_s"}


def test_unknown_group_pairs_affect_accuracy_but_not_gaps():
    known, _ = compute_link_metrics(*to_columns(MIXED_PAIRS), 0.0, "strict")
    metrics, _ = compute_link_metrics(
        *to_columns([*MIXED_PAIRS, (-1, 0, 1, 0.9), (-1, -1, 0, 0.1)]), 0.0, "strict"
    )
    assert [metrics[name] for name in GAP_NAMES] == [known[name] for name in GAP_NAMES]
    assert metrics["accuracy"] == 9 / 14
    metrics, notes = compute_link_metrics(
        *to_columns([(-1, 0, 1, 0.9), (-1, -1, 0, 0.1)]), 0.0, "strict"
    )
    assert all(math.isnan(metrics[name]) and name in notes for name in GAP_NAMES)


def test_saturated_probabilities_preserve_ranking():
    logits, is_linked = np.float32([50, 60, 70, 80]), np.array([False, False, True, True])
    threshold = select_threshold(logits, is_linked, "strict")
    metrics, _ = compute_link_metrics(logits, is_linked, np.zeros((4, 2), int), threshold, "strict")
    assert metrics["auc"] == metrics["accuracy"] == 1


@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_link_metric_invariants_on_random_pairs(protocol):
    for seed in range(150):
        logits, is_linked, endpoint_groups = sample_pairs(seed)
        metrics, notes = compute_link_metrics(logits, is_linked, endpoint_groups, 0.0, protocol)
        gaps = {name: metrics[name] for name in GAP_NAMES}
        assert gaps == pytest.approx(
            compute_reference_gaps(logits, is_linked, endpoint_groups, protocol), nan_ok=True
        )
        assert all(name in notes for name, value in metrics.items() if math.isnan(value))
        for kind in ("dp", "eo"):
            for coarser in "mg":
                assert not gaps[f"{kind}_s"] < gaps[f"{kind}_{coarser}"] - 1e-12
        renamed = np.random.default_rng(seed).permutation(9)[endpoint_groups[:, ::-1]]
        assert compute_link_metrics(logits, is_linked, renamed, 0.0, protocol)[0] == pytest.approx(
            metrics, nan_ok=True
        )
        expected_threshold = max(
            np.unique(logits), key=lambda candidate: np.sum((logits >= candidate) == is_linked)
        )
        assert select_threshold(logits, is_linked, "strict") == expected_threshold


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_distances_equal_pairwise_means(to_matrix):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        rows = (rng.normal(100, 1, (40, 5)) * (rng.random((40, 5)) < 0.6)).astype(np.float32)
        groups = rng.choice([-1, 0, 1, 3], size=40)
        squares, known = pdist(rows[groups >= 0], "sqeuclidean"), groups[groups >= 0, None]
        intra, inter = squares[pdist(known) == 0].mean(), squares[pdist(known) > 0].mean()
        expected = {"intra_distance": intra, "inter_distance": inter}
        metrics, notes = compute_embedding_distances(to_matrix(rows), groups)
        assert metrics == pytest.approx(expected | {"distance_ratio": intra / inter})
        assert not notes


@pytest.mark.parametrize(
    ("rows", "groups", "undefined"),
    [
        (np.eye(3), [0, 0, 0], {"inter_distance"}),
        (np.eye(3), [0, 1, 2], {"intra_distance"}),
        (np.eye(3), [-1, -1, -1], {"intra_distance", "inter_distance"}),
        (np.full((3, 2), 0.1), [0, 0, 1], set()),
    ],
)
def test_undefined_distance_has_note(rows, groups, undefined):
    metrics, notes = compute_embedding_distances(rows, np.array(groups))
    missing = {name for name, value in metrics.items() if math.isnan(value)}
    assert missing == notes.keys() == undefined | {"distance_ratio"}
