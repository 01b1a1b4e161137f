"""Each decoder equals its PyG reference, given the same initial weights and random draws."""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from scipy import sparse

from ray_fair.core.stages import StageContext
from ray_fair.link.decoders import diversity
from ray_fair.link.decoders.fairgt import compute_eigenvectors
from ray_fair.link.decoders.gfame import MixtureConv
from ray_fair.link.decoders.negative_sampling import NegativeSampler
from ray_fair.link.splits import create_adjacency
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.random import RunGenerators
from ray_fair.training.optimizer import BatchedAdam
from tests.link.decoders.factories import (
    DECODER_EDGES,
    GRAPH_DECODERS,
    NODE_COUNT,
    create_features,
    create_run,
    create_sensitive,
    create_split,
    create_training,
    get_pairs,
)
from tests.link.factories import (
    DEVICES,
)
from tests.oracles.text_decoder import REFERENCE_DECODERS, compute_dot_products
from tests.training_checks import disable_capture

CASES = {
    "dense": (1, {"edges": "all"}),
    "no dropout": (1, {"edges": "all", "dropout": 0.0}),
    "sparse, one layer": (0.05, {"edges": "all", "layers": 1}),
    "deep": (1, {"edges": "all", "layers": 3, "activation": "relu"}),
    "dropedge": (0.05, {"edges": "dropedge", "edge_dropout": 0.3}),
    "fairdrop": (1, {"edges": "fairdrop", "epochs": 11, "weight_decay": 1e-3}),
    "padded": (1, {"edges": "fairdrop"}),
}


class RecordedDraws:
    """Records the random draws of a batch of one run, and replays them as a `TorchDraws`."""

    def __init__(self, monkeypatch, padded_node_count):
        self.results, self.padded_node_count = defaultdict(deque), padded_node_count
        for owner, name in [
            (Dropout, "draw_mask"),
            (MixtureConv, "draw_noise"),
            (NegativeSampler, "draw_pairs"),
            (RunGenerators, "draw_uniform"),
            (diversity, "draw_contrast_sample"),
        ]:
            monkeypatch.setattr(owner, name, self.wrap_function(name, getattr(owner, name)))

    def wrap_function(self, name, function):
        def record_result(*arguments):
            self.results[name].append(function(*arguments))
            return self.results[name][-1]

        return record_result

    def apply_dropout(self, x, rate, is_training):
        if not (rate and is_training):
            return x
        # The decoders store a node's tokens in the leading axes, and keys before queries.
        mask = self.results["draw_mask"].popleft()
        if x.ndim == 4:
            return x * mask.view(3, 3, self.padded_node_count, -1).permute(2, 3, 1, 0)[: len(x)]
        mask = mask.view(-1, self.padded_node_count, x.shape[-1]).transpose(0, 1)
        return x * mask[: len(x)].reshape(x.shape)

    def draw_noise(self, logits):
        return self.results["draw_noise"].popleft()[0, : len(logits)]

    def draw_edge_values(self, value_count, epoch, device):
        draws = [values for values in self.results["draw_uniform"] if values.ndim == 3]
        return [values for values in draws if values.shape[1] <= 2][epoch - 1].view(value_count)

    def draw_negatives(self, graph, node_count, pair_count):
        pattern = self.results["draw_pairs"].popleft()
        assert len(pattern.rows) == pair_count
        return torch.stack([pattern.rows, pattern.columns])

    def draw_contrast_sample(self, sorted_graph, degrees, node_count):
        walks, walk_counts, nodes = self.results["draw_contrast_sample"].popleft()
        assert len(nodes) == node_count
        return torch.stack([walks.rows, walks.columns]), walk_counts, nodes


def create_reference(name, training, monkeypatch):
    (run,), nodes = training.runs, training.graph.targets
    features = nodes.backend.to_tensor(sparse.csr_array(run.features))
    # In the order in which the edge samplers draw their values.
    edges = get_pairs(training.graph.undirected_edges)
    np.testing.assert_array_equal(
        *(np.unique(pairs, axis=0) for pairs in (edges[:, ::-1], run.split.train_edges))
    )
    reference = REFERENCE_DECODERS[name](features, edges, create_sensitive(), run.params).to(
        features
    )
    with torch.no_grad():
        for weight, stacked in reference.pair_weights(training.decoder):
            weight.copy_(stacked[0])
    reference.draws = RecordedDraws(monkeypatch, nodes.size)
    return reference


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "case"),
    [
        (name, case)
        for name in GRAPH_DECODERS
        for case, (_, values) in CASES.items()
        if (name, values["edges"]) in DECODER_EDGES
    ],
)
def test_training_equals_pytorch_geometric(name, case, device, monkeypatch):
    density, values = CASES[case]
    if case == "padded":
        monkeypatch.setattr("ray_fair.nn.nodes._MIN_PADDED_ROWS", 0)
    run = create_run(name, features=create_features(density), selection="last", **values)
    if case == "no dropout":
        monkeypatch.setattr("ray_fair.link.decoders.fairgt._CPU_CHUNK_NODE_COUNT", 64)
    training = create_training(name, [run], device)
    assert (training.graph.targets.size > NODE_COUNT) == (case == "padded")
    reference = create_reference(name, training, monkeypatch)
    with disable_capture():
        (result,) = training.fit(StageContext(device))
    losses, aucs = reference.fit(run.split.val)
    assert result.curves["loss"] == pytest.approx(losses, rel=1e-7)
    assert result.curves["val_auc"] == pytest.approx(aucs, abs=2e-4)
    for weight, stacked in reference.pair_weights(training.decoder):
        torch.testing.assert_close(stacked[0], weight, atol=1e-6, rtol=0)
    expected = compute_dot_products(
        reference(reference.graph), torch.tensor(run.split.test.endpoints.T, device=device)
    )
    np.testing.assert_allclose(result.last.test, expected.detach().cpu(), atol=1e-6)


@pytest.mark.parametrize(("name", "edges"), DECODER_EDGES)
def test_gradients_equal_pytorch_geometric(name, edges, monkeypatch):
    training = create_training(name, [create_run(name, edges=edges, epochs=1)])
    reference, gradients = create_reference(name, training, monkeypatch), {}

    def record_first_gradients(optimizer, parameters):
        for parameter in parameters:
            gradients.setdefault(parameter, parameter.grad.clone())

    monkeypatch.setattr(BatchedAdam, "step", record_first_gradients)
    training.fit(StageContext())
    reference.compute_loss(*next(reference.sample_edges())).backward()
    for weight in reference.parameters():
        weight.data = weight.grad
    pairs = list(reference.pair_weights(training.decoder))
    assert len(pairs) == len(list(training.decoder.parameters()))
    for expected, stacked in pairs:
        torch.testing.assert_close(gradients[stacked][0], expected, atol=1e-9, rtol=1e-6)


def test_fairgt_tokens_equal_the_dense_definition():
    run, groups = create_run("fairgt"), create_sensitive()
    edges = create_split(1).train_edges
    values, vectors = np.linalg.eigh(create_adjacency(edges, NODE_COUNT).toarray())
    vectors = vectors[:, np.argsort(-np.abs(values))[:2]]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), [0, 1]])
    np.testing.assert_allclose(compute_eigenvectors(edges, NODE_COUNT, 2), vectors, atol=1e-7)
    same_group = ((groups[:, None] == groups) & (groups >= 0)) * (1 - np.eye(NODE_COUNT))
    node_tokens = np.hstack([run.features, vectors])
    expected = np.stack(
        [node_tokens, same_group @ node_tokens, same_group @ same_group @ node_tokens], 1
    )
    reference = REFERENCE_DECODERS["fairgt"](torch.tensor(run.features), edges, groups, run.params)
    np.testing.assert_allclose(reference.tokens, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "edges"), DECODER_EDGES)
def test_reference_trains_in_float32_with_its_own_draws(name, edges, device):
    run = create_run(name, edges=edges, epochs=2)
    features = torch.tensor(run.features, dtype=torch.float32, device=device)
    reference = REFERENCE_DECODERS[name](
        features, run.split.train_edges, create_sensitive(), run.params
    )
    assert np.isfinite(reference.to(device).fit(run.split.val)).all()
