from itertools import combinations

import numpy as np
import pytest
import torch

from ray_fair.data.dataset import TEST
from ray_fair.node.attacks.gfair import attack as gfair
from ray_fair.node.attacks.gfair import row_blocks
from ray_fair.node.attacks.gfair.density import DensityGap
from ray_fair.node.attacks.gfair.flips import FlipEvaluator
from ray_fair.node.attacks.gfair.surrogate import fit_surrogate
from ray_fair.node.attacks.params import GFairParams
from ray_fair.node.attacks.surrogate import compute_contrast_weights
from ray_fair.node.task import Task, split_nodes
from tests.node.attacks.replay import record_draws
from tests.node.factories import (
    FLOAT64_BACKEND,
    assert_equal_to_rounding,
    each_layout,
    make_dataset,
)
from tests.oracles.edge_attacks import (
    ReferenceFlipEvaluator,
    compute_reference_density_gap,
    iterate_gfair_surrogates,
)
from tests.training_checks import CheckpointingContext, SimulatedCrash, set_checkpoint_interval


def make_evaluators(node_count, seed, layout="dense"):
    dataset = make_dataset(layout, node_count, seed=seed)
    task, test_nodes = Task.from_dataset(dataset, 1, FLOAT64_BACKEND), split_nodes(dataset, 1)[TEST]
    params = GFairParams(steps=15, lr=0.03)
    weights = fit_surrogate(task, params, "strict", seed)
    evaluator = FlipEvaluator(task.graph, *weights, task.train, test_nodes)
    return evaluator, ReferenceFlipEvaluator(task, *weights, test_nodes)


@pytest.mark.parametrize("scale", [0.2, 3, 60])
def test_density_gap_and_gradient_match_reference(scale):
    rng = np.random.default_rng(0)
    groups = rng.integers(-1, 2, size=60)
    probabilities = torch.tensor(scale * rng.normal(groups / 2)).sigmoid()
    actual = DensityGap(probabilities.numpy(), compute_contrast_weights(groups == 0, groups == 1))
    reference = compute_reference_density_gap(probabilities.requires_grad_(), groups)
    assert actual.compute_value() == pytest.approx(reference.item(), rel=1e-9)
    assert_equal_to_rounding(
        torch.tensor(actual.compute_gradient()), torch.autograd.grad(reference, probabilities)[0]
    )


@each_layout
def test_surrogate_matches_reference_under_each_protocol(layout, monkeypatch):
    monkeypatch.setattr(row_blocks, "_VALUES_PER_BLOCK", 200)
    task, params = (
        Task.from_dataset(make_dataset(layout, 70), 1, FLOAT64_BACKEND),
        GFairParams(steps=5, lr=1.0),
    )
    with record_draws() as draws:
        strict = fit_surrogate(task, params, "strict", 2)
    reference = iterate_gfair_surrogates(
        task, params, np.random.default_rng(0), layout == "sparse", draws
    )
    iterates, losses = zip(*reference, strict=True)
    assert np.argmin(losses) < 4
    for actual, step in ((strict, 4), (fit_surrogate(task, params, "paper", 2), np.argmin(losses))):
        np.testing.assert_allclose(np.append(*actual), iterates[step], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_resumed_surrogate_equals_uninterrupted_one(protocol):
    arguments = (
        Task.from_dataset(make_dataset(), 1, FLOAT64_BACKEND),
        GFairParams(steps=7, lr=1.0),
        protocol,
        0,
    )
    context = CheckpointingContext(crash_at_save=2)
    with set_checkpoint_interval(2), pytest.raises(SimulatedCrash):
        fit_surrogate(*arguments, context)
    np.testing.assert_equal(fit_surrogate(*arguments, context), fit_surrogate(*arguments))
    assert context.shared_state["load_count"] == 1


@pytest.mark.parametrize(("seed", "layout"), [(0, "dense"), (1, "dense"), (2, "sparse")])
def test_incremental_updates_match_reference(seed, layout):
    (actual, reference), rng = make_evaluators(40, seed, layout), np.random.default_rng(seed)
    pairs = rng.permutation(list(combinations(range(40), 2)))
    edges = rng.permutation(reference.task.graph.edges)[:25]
    flipped = np.unique(np.concatenate([pairs[:25], edges]), axis=0)
    for pair in rng.permutation(flipped):
        actual.flip_pair(pair)
        reference.flip_pair(pair)
    np.testing.assert_allclose(
        (actual.compute_gap(), actual.compute_loss()), reference.compute_gap_and_loss(), atol=1e-12
    )
    pairs = pairs[~np.isin(pairs @ (40, 1), flipped @ (40, 1))]
    expected = np.transpose([reference.compute_gap_and_loss(pair) for pair in pairs])
    np.testing.assert_allclose(actual.evaluate_flips(pairs), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("seed", "tolerance", "keeps_all_flips"), [(1, 0.05, True), (6, 0.005, False)]
)
def test_full_search_matches_reference(seed, tolerance, keeps_all_flips, monkeypatch):
    monkeypatch.setattr(gfair, "_PAIRS_PER_BLOCK", 100)
    actual, reference = make_evaluators(36, seed)
    params = GFairParams(budget=2, search="full", tolerance=tolerance)
    pairs, _ = gfair.select_flips(actual, params, np.random.default_rng(0))
    assert [tuple(pair) for pair in pairs] == reference.select_flips(params)
    assert (len(pairs) == 2) == keeps_all_flips


def test_pool_search_reaches_95_percent_of_full_search():
    def compute_gap_increase(search, seed):
        evaluator, params = make_evaluators(400, seed)[0], GFairParams(budget=8, search=search)
        clean_gap = evaluator.compute_gap()
        return gfair.select_flips(evaluator, params, np.random.default_rng(seed))[1] - clean_gap

    pool, full = (
        np.mean([compute_gap_increase(search, seed) for seed in range(3)])
        for search in ("pool", "full")
    )
    assert pool > 0.95 * full > 0.1


@pytest.mark.parametrize("seed", range(3))
def test_flips_match_reported_gap_and_loss_tolerance(seed):
    (actual, reference) = make_evaluators(120, seed)
    params = GFairParams(budget=30, tolerance=0.002)
    clean_gap, clean_loss = reference.compute_gap_and_loss()
    pairs, reported_gap = gfair.select_flips(actual, params, np.random.default_rng(seed))
    for pair in pairs:
        reference.flip_pair(pair)
    gap, loss = reference.compute_gap_and_loss()
    assert gap == pytest.approx(reported_gap)
    assert gap > clean_gap
    assert loss == pytest.approx(clean_loss, rel=0.002)
