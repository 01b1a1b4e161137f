import numpy as np
import pytest
import torch
from scipy import sparse

from ray_fair.nn import perceptron
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap
from ray_fair.nn.nodes import GraphInput, NodeSet
from tests.node.factories import FLOAT64_BACKEND, assert_equal_to_rounding


@pytest.fixture
def x(monkeypatch):
    """Features with two large columns, so that most hidden units have one sign per row block."""
    monkeypatch.setattr(perceptron, "_MIN_PARTITIONED_ROWS", 1)
    monkeypatch.setattr(perceptron, "_MAX_BLOCK_ROWS", 32)
    features = np.random.default_rng(0).random((300, 9)) * [40, 15, *[1] * 7]
    features[:3] = 0
    graph = GraphInput(sparse.csr_array((300, 300)), features, np.zeros(300), FLOAT64_BACKEND)
    return ConstantFeatures(
        NodeSet([graph] * 3, [np.arange(node_count) for node_count in (300, 170, 0)])
    )


def create_layer(x):
    layer = perceptron.Perceptron()
    layer.track_signs(x, 50)
    return layer


def draw_weights(*shape, seed):
    return FLOAT64_BACKEND.to_tensor(
        np.random.default_rng(seed).normal(size=shape)
    ).requires_grad_()


@pytest.mark.parametrize("has_bias", [False, True])
def test_partitioned_rows_match_autograd_across_weight_updates(x, has_bias):
    weight, second_weight = draw_weights(3, 9, 50, seed=1), draw_weights(3, 50, 4, seed=2)
    first_map = LinearMap(weight, draw_weights(3, 50, seed=3) if has_bias else None)
    is_row = x.nodes.mean_weights[..., None] > 0
    parameters = [tensor for tensor in (*first_map, second_weight) if tensor is not None]
    layer, output_gradient = create_layer(x), draw_weights(3, 300, 4, seed=4)
    for seed, step_size in enumerate([0.01, 0.01, 0, 0.1, 0.1, 3, 0.01, 0.3], 5):
        actual, expected = (
            layer(x, first_map, second_weight),
            (first_map(x.dense).relu() @ second_weight) * is_row,
        )
        assert_equal_to_rounding(actual, expected)
        assert_equal_to_rounding(
            *(
                torch.autograd.grad(output, parameters, output_gradient)
                for output in (actual, expected)
            )
        )
        for tensor in parameters:
            tensor.data += step_size * draw_weights(*tensor.shape, seed=seed).detach()


def test_nan_weight_affects_only_its_run(x):
    weight = draw_weights(3, 9, 50, seed=1).detach()
    weight[0, 4, 7] = torch.nan
    output = create_layer(x)(x, LinearMap(weight), draw_weights(3, 50, 4, seed=2))
    assert output[0].isnan().all()
    assert output[1:].isfinite().all()
