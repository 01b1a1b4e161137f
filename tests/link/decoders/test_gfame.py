import numpy as np
import pytest
import torch
from scipy.stats import kstest

from ray_fair.core.stages import StageContext
from ray_fair.link.decoders import diversity
from ray_fair.link.splits import create_adjacency
from tests.link.decoders.factories import NODE_COUNT, create_run, create_training, get_pairs
from tests.oracles.text_decoder import compute_exact_embedding_loss


def test_one_expert_without_diversity_losses_equals_gcn_with_fairdrop():
    zero_weights = dict.fromkeys(
        ("embedding_diversity", "layer_diversity", "expert_diversity"), 0.0
    )
    values = {"edges": "fairdrop", "epochs": 12, "dropout": 0.0}
    gfame_run = create_run("gfame", experts=1, top=1, graph_norm=False, **values, **zero_weights)
    gfame = create_training("gfame", [gfame_run])
    gcn = create_training("gcn", [create_run("gcn", **values)])
    for mixture, conv in zip(gfame.decoder.convs, gcn.decoder.convs, strict=True):
        mixture.experts.data[:, 0] = conv.weight.data
    (expected,), (result,) = gcn.fit(StageContext()), gfame.fit(StageContext())
    assert result.curves["loss"] == pytest.approx(expected.curves["loss"], rel=1e-9)
    np.testing.assert_allclose(result.best.test, expected.best.test, rtol=1e-9)


def test_sampled_embedding_loss_approximates_exact_loss():
    run = create_run("gfame", epochs=10, lr=0.03, dropout=0.0)
    training = create_training("gfame", [run])
    training.fit(StageContext())
    states, graph = training.compute_states(), training.graph
    adjacency = create_adjacency(run.split.train_edges, NODE_COUNT).toarray()
    generators = training.decoder.generators
    samples = [diversity.draw_contrast_sample(graph, 50, generators) for _ in range(200)]
    walks = np.zeros((NODE_COUNT, NODE_COUNT))
    for sample in samples:
        assert len(sample.nodes.unique()) == 50
        weights = sample.walk_counts.numpy() / len(samples)
        np.add.at(walks, tuple(get_pairs(sample.walks).T), weights)
    deviations = np.sqrt(adjacency * (adjacency.sum(0) - 1) @ adjacency / len(samples))
    assert (np.abs(walks - adjacency @ adjacency) <= 5 * deviations + 1e-9).all()
    np.testing.assert_allclose(walks.sum(1), (adjacency @ adjacency).sum(1))
    exact_loss = compute_exact_embedding_loss(states[0], torch.tensor(adjacency @ adjacency)).item()
    losses = [
        diversity.compute_embedding_loss(states, sample, graph.targets).item() for sample in samples
    ]
    assert np.mean(losses) == pytest.approx(exact_loss, rel=0.03)


def test_gate_noise_is_standard_normal_and_finite(monkeypatch):
    conv = create_training("gfame", [create_run("gfame")]).decoder.convs[0]
    assert kstest(conv.draw_noise(torch.empty(1, 20_000, 3)).flatten(), "norm").pvalue > 0.01
    extremes = torch.tensor([[0, 1 - 2**-24]])
    monkeypatch.setattr(conv.generators, "draw_uniform", lambda *shape: extremes)
    assert conv.draw_noise(torch.empty(1, 2)).isfinite().all()
