"""Each product equals its dense definition, in value and in gradient."""

import numpy as np
import pytest
import torch
from scipy import sparse

from ray_fair.nn.blocks import build_input
from ray_fair.nn.linear import LinearMap, apply_relu_layer
from ray_fair.nn.matmul import matmul, sum_outer_products
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.pattern import SparsityPattern, segment_softmax
from ray_fair.nn.sparse import SparseMatrix
from tests.nn.helpers import assert_equal_with_gradients, draw_tensors, each_backend


@each_backend
@pytest.mark.parametrize("density", [0, 0.05, 0.5])
@pytest.mark.parametrize("width", [1, 17])
def test_block_diagonal_product_equals_dense(backend, density, width):
    rng = np.random.default_rng(0)
    blocks = [
        sparse.random_array(shape, density=density, rng=rng) for shape in [(30, 9), (7, 20), (0, 3)]
    ]
    padded = np.zeros((3, 30, 20))
    for target, block in zip(padded, blocks, strict=True):
        target[: block.shape[0], : block.shape[1]] = block.toarray()
    (x,) = draw_tensors((3, width, 20), backend=backend)
    actual = SparseMatrix(blocks, backend.device, backend.dtype) @ x.mT
    assert_equal_with_gradients(actual, backend.to_tensor(padded) @ x.mT, [x])


def test_sparse_product_rejects_mismatched_shape():
    with pytest.raises(ValueError, match=r"shape \(3, 3\) by a tensor of shape \(4, 2\)"):
        SparseMatrix(sparse.eye_array(3)) @ torch.ones(4, 2)


@each_backend
@pytest.mark.parametrize("width", [1, 2, 5])
def test_pattern_products_equal_dense(backend, width):
    rng = np.random.default_rng(width)
    rows = backend.to_index_tensor(np.sort(rng.integers(30, size=90)))
    columns = backend.to_index_tensor(rng.integers(20, size=90))
    pattern = SparsityPattern(rows, columns, (30, 20))
    values, left, right = draw_tensors((90,), (30, width), (20, width), backend=backend)
    matrix = values.new_zeros(30, 20).index_put((rows, columns), values, accumulate=True)
    assert_equal_with_gradients(pattern.multiply(values, right), matrix @ right, [values, right])
    dot_products = (left @ right.T)[rows, columns]
    assert_equal_with_gradients(
        pattern.compute_dot_products(left, right), dot_products, [left, right]
    )


@pytest.mark.parametrize("offset", [0, 55, -55, 5000, -5000])
def test_segment_softmax_equals_softmax_at_any_magnitude(offset):
    (scores,) = draw_tensors((4, 50))
    shifted = scores + torch.tensor([[offset], [0], [offset], [0]])
    actual = segment_softmax(shifted.flatten(), torch.arange(4).repeat_interleave(50), 5)
    assert_equal_with_gradients(actual.view(4, 50), scores.softmax(1), [scores])


@each_backend
@pytest.mark.parametrize("transposed", [None, False, True])
@pytest.mark.parametrize(("inner_width", "width"), [(1, 1), (1, 5), (5, 1), (7, 3), (3, 20)])
def test_matmul_equals_torch(backend, transposed, inner_width, width):
    left, right = draw_tensors((2, 1024, inner_width), (2, inner_width, width), backend=backend)
    actual = matmul(left, right, transposed=transposed)
    assert_equal_with_gradients(actual, left @ right, [left, right])


@pytest.mark.parametrize("chunk_count", [None, 1, 2, 64])
@pytest.mark.parametrize("is_column_major", [False, True])
def test_sum_outer_products_does_not_depend_on_chunks(chunk_count, is_column_major):
    left, right = draw_tensors((3, 128, 5), (3, 128, 2))
    stored = left.mT.contiguous().mT if is_column_major else left
    torch.testing.assert_close(sum_outer_products(stored, right, chunk_count), left.mT @ right)


@each_backend
@pytest.mark.parametrize(
    "graph_indices", [(0, 1, 0, 1), (0, 0, 1, 1)], ids=["interleaved", "adjacent"]
)
@pytest.mark.parametrize(("hop_count", "has_bias"), [(0, True), (1, False), (2, True)])
@pytest.mark.parametrize(
    ("edge_density", "feature_density"), [(0.05, 1), (0.05, 0.5), (0.05, 0.01), (0.003, 0.004)]
)
def test_constant_features_equal_the_dense_product(
    backend, graph_indices, hop_count, has_bias, edge_density, feature_density
):
    rng, graphs, node_sets = np.random.default_rng(0), [], []
    for node_count in (80, 90):
        adjacency = sparse.random_array(
            (node_count, node_count), density=edge_density, rng=rng, format="csr"
        )
        features = sparse.random_array(
            (node_count, 200), density=feature_density, rng=rng, format="csr"
        )
        features = features.toarray() if feature_density == 1 else features
        graphs.append(GraphInput(adjacency, features, np.zeros(node_count, int), backend))
        node_sets.append(rng.permutation(node_count)[: node_count // 4])
    nodes = NodeSet(
        [graphs[index] for index in graph_indices], [node_sets[index] for index in graph_indices]
    )
    x, blocks = build_input(nodes, hop_count)
    for block in blocks:
        x = block.aggregate(x)
    weight, bias = draw_tensors((4, 200, 6), (4, 6), backend=backend)
    actual = x.project(weight, bias if has_bias else None)
    for run_index, (graph, indices) in enumerate(zip(nodes.graphs, nodes.indices, strict=True)):
        rows = np.linalg.matrix_power(graph.adjacency.toarray(), hop_count) @ graph.features
        expected = backend.to_tensor(rows[indices]) @ weight[run_index] + (
            bias[run_index] if has_bias else 0
        )
        assert_equal_with_gradients(actual[run_index, : len(indices)], expected, [weight, bias])


@pytest.mark.parametrize(
    ("dead_counts", "expected_width"),
    [((0, 0), 32), ((21, 21), 16), ((16, 28), 16), ((32, 3), 32), ((32, 32), 8)],
)
def test_pruning_dead_relu_units_preserves_outputs_and_gradients(dead_counts, expected_width):
    inputs = draw_tensors((2, 2048, 5), (2, 5, 32), (2, 32), (2, 32, 3), (2, 3))
    x, weight, bias, next_weight, next_bias = inputs
    units = np.random.default_rng(0).permutation(32)
    bias.data.zero_()
    for run_index, dead_count in enumerate(dead_counts):
        bias.data[run_index, units[:dead_count]] = -1e3
    hidden, next_map = apply_relu_layer(
        x, LinearMap(weight, bias), LinearMap(next_weight, next_bias)
    )
    expected = (x @ weight + bias[:, None]).relu() @ next_weight + next_bias[:, None]
    assert hidden.shape[-1] == expected_width
    assert_equal_with_gradients(next_map(hidden), expected, inputs)
