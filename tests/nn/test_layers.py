"""Properties of the losses, normalizations, dropout and the run axis."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

from ray_fair.nn import losses
from ray_fair.nn.blocks import build_input
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.linear import Linear, LinearMap
from ray_fair.nn.module import select_run, stack_modules
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.normalization import compute_channel_deviations, compute_spectral_norm
from ray_fair.nn.random import RunGenerators
from tests.nn.helpers import (
    assert_equal_gradients,
    assert_equal_with_gradients,
    draw_tensors,
    each_backend,
)
from tests.node.factories import FLOAT64_BACKEND

each_seed = pytest.mark.parametrize("seed", range(3))


def make_nodes(node_counts, features=None, backend=FLOAT64_BACKEND):
    max_node_count = max(node_counts)
    features = np.ones((max_node_count, 1)) if features is None else features
    graph = GraphInput(
        sparse.csr_array((max_node_count, max_node_count)),
        features,
        np.zeros(max_node_count, int),
        backend,
    )
    return NodeSet(
        [graph] * len(node_counts), [np.arange(node_count) for node_count in node_counts]
    )


def make_batch(modules, seeds=None, backend=FLOAT64_BACKEND):
    return stack_modules(modules, RunGenerators(seeds or range(len(modules)), backend))


@each_seed
def test_cross_entropy_ignores_padding(seed):
    (logits,), node_counts = draw_tensors((2, 9, 3), seed=seed), (9, 4)
    labels = FLOAT64_BACKEND.to_index_tensor(np.random.default_rng(seed).integers(3, size=(2, 9)))
    actual = losses.cross_entropy(logits, labels, make_nodes(node_counts).mean_weights)
    expected = [
        functional.cross_entropy(logits[run_index, :node_count], labels[run_index, :node_count])
        for run_index, node_count in enumerate(node_counts)
    ]
    assert_equal_with_gradients(actual, torch.stack(expected), [logits])


@each_seed
def test_gradient_only_losses_match_reference_gradients(seed):
    (logits,), weights = draw_tensors((2, 9, 3), seed=seed), make_nodes((9, 4)).mean_weights
    labels = FLOAT64_BACKEND.to_index_tensor(np.random.default_rng(seed).integers(2, size=(2, 9)))
    terms = functional.softplus(logits) - labels[..., None] * logits
    actual = losses.binary_cross_entropy_gradient_only(logits, labels, weights)
    assert_equal_gradients(actual, (terms.mean(2) * weights).sum(1), [logits])
    actual = losses.binary_cross_entropy(logits[..., 0], labels, weights)
    assert_equal_with_gradients(actual, (terms[..., 0] * weights).sum(1), [logits])
    terms = (logits.sigmoid() - 0.5).square()
    actual = losses.confusion_loss_gradient_only(logits, weights)
    assert_equal_gradients(actual, (terms.mean(2) * weights).sum(1), [logits])


@pytest.mark.parametrize("channel_count", [2, 40])
def test_linear_squared_error_matches_mse_gradient(channel_count):
    features, node_counts = np.random.default_rng(0).normal(size=(9, channel_count)), (9, 4)
    targets, _ = build_input(make_nodes(node_counts, features), 0)
    (hidden,), linear = (
        draw_tensors((2, 9, 3)),
        make_batch([Linear(3, channel_count) for _ in node_counts]),
    )
    errors = (
        hidden @ linear.weight + linear.bias[:, None] - FLOAT64_BACKEND.to_tensor(features)
    ).square()
    expected = torch.stack(
        [errors[run_index, :node_count].mean() for run_index, node_count in enumerate(node_counts)]
    )
    actual = losses.linear_squared_error(hidden, linear.get_map(), targets)
    assert_equal_gradients(actual, expected, [hidden, *linear.parameters()])


@pytest.mark.parametrize("has_biases", [(True, True), (True, False), (False, True), (False, False)])
def test_composed_map_equals_sequential_application(has_biases):
    x, first_weight, second_weight, *biases = inputs = draw_tensors(
        (2, 9, 4), (2, 4, 5), (2, 5, 3), (2, 5), (2, 3)
    )
    first_map, second_map = (
        LinearMap(weight, bias if has_bias else None)
        for weight, bias, has_bias in zip(
            (first_weight, second_weight), biases, has_biases, strict=True
        )
    )
    assert_equal_with_gradients(first_map.compose(second_map)(x), second_map(first_map(x)), inputs)


@each_seed
def test_channel_deviations_ignore_padding_and_pass_gradcheck(seed):
    (x,), weights = draw_tensors((2, 9, 3), seed=seed), make_nodes((9, 4)).mean_weights
    expected = torch.stack([x[0].std(0, correction=0), x[1, :4].std(0, correction=0)])[:, None]
    assert_equal_with_gradients(compute_channel_deviations(x, weights), expected, [x])
    assert torch.autograd.gradcheck(lambda x: compute_channel_deviations(x, weights), [x])


@each_seed
@pytest.mark.parametrize("shape", [(128, 2), (20, 7), (3, 7), (1, 2)])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_spectral_norm_equals_the_largest_singular_value(seed, shape, scale):
    (matrices,) = draw_tensors((4, *shape), seed=seed)
    expected = torch.linalg.svdvals(matrices)[:, 0]
    assert_equal_with_gradients(
        compute_spectral_norm(scale * matrices) / scale, expected, [matrices]
    )


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-3])
def test_spectral_norm_is_accurate_for_close_singular_values_in_float32(gap):
    basis = torch.linalg.qr(draw_tensors((30, 3))[0].detach()).Q
    matrices = (basis * torch.tensor([2, 2 - gap, 1.0]))[None].float()
    assert compute_spectral_norm(matrices).item() == pytest.approx(2, rel=1e-5)


@each_backend
@pytest.mark.parametrize("rate", [0.0, 0.2, 0.5, 0.9])
def test_dropout_masks_are_independent_and_preserve_the_mean(backend, rate):
    dropout = make_batch([Dropout(rate)] * 2, backend=backend)
    x = backend.to_tensor(np.ones((2, 9999, 67)))
    output = dropout(x)
    is_kept = (output != 0).double()
    assert output.unique()[-1].item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert is_kept.mean().item() == pytest.approx(1 - rate, abs=0.002)
    assert is_kept.mean(1).flatten().tolist() == pytest.approx([1 - rate] * 134, abs=0.025)
    for other in (is_kept.flip(0), is_kept.roll(1, 2), dropout(x) != 0):
        assert (is_kept * other).mean().item() == pytest.approx((1 - rate) ** 2, abs=0.003)
    assert torch.equal(dropout.eval()(x), x)


@each_backend
@pytest.mark.parametrize("rate", [0.3, 0.5])
def test_dropout_masks_do_not_depend_on_the_batch(backend, rate):
    node_counts, seeds = (3001, 7), (5, 6)
    batched, nodes = (
        make_batch([Dropout(rate)] * 2, seeds, backend),
        make_nodes(node_counts, None, backend),
    )
    masks = [batched(backend.to_tensor(np.ones((2, nodes.size, 3))), nodes) for _ in range(2)]
    for run_index, (node_count, seed) in enumerate(zip(node_counts, seeds, strict=True)):
        single_run = make_batch([Dropout(rate)], [seed], backend)
        for mask in masks:
            assert torch.equal(
                mask[run_index, :node_count],
                single_run(backend.to_tensor(np.ones((1, node_count, 3))))[0],
            )


def test_select_run_equals_the_unstacked_module():
    modules, (x,) = [Linear(3, 2) for _ in range(3)], draw_tensors((1, 5, 3))
    stacked = make_batch(modules)
    for index, module in enumerate(modules):
        expected = x @ module.weight.double() + module.bias
        torch.testing.assert_close(select_run(stacked, index)(x), expected)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([Dropout(0.1), Dropout(0.2)], "The runs of a batch differ"),
        ([nn.Linear(1, 1), nn.Linear(1, 1)], "Linear is not a BatchedModule"),
    ],
)
def test_stack_modules_rejects_incompatible_modules(modules, message):
    with pytest.raises(ValueError, match=message):
        make_batch(modules)
