"""Users' decoders: PyG modules, and subclasses of `ray_fair.own.Network`."""

from typing import ClassVar

import numpy as np
import pytest
import torch

from ray_fair.link.splits import add_reverse_edges, get_link_split
from ray_fair.own import Network, RunError
from tests.plugins.runner import NET_SOURCE, NETWORK_DECODER, PYG_MODEL, PluginRunner, get_scores


@pytest.mark.parametrize(
    "decoder",
    [
        NETWORK_DECODER,
        {"decoder": PYG_MODEL["model"], "decoder.epochs": 15, "decoder.out_channels": 8},
        {"decoder": PYG_MODEL["model"], "decoder.epochs": 15, "decoder.edges": "dropedge"},
    ],
    ids=["network", "module", "dropedge"],
)
def test_decoder_learns_reproducibly(decoder):
    first, repeated = (PluginRunner().run({**decoder, "decoder.lr": 0.01}) for _ in range(2))
    assert get_scores(first) == get_scores(repeated)
    assert first.curves["loss"][-1] < first.curves["loss"][0]
    assert first.metrics["test_auc"] > 0.55


def test_penalty_is_added_to_loss():
    unpenalized, penalized = (
        PluginRunner().run({**NETWORK_DECODER, "decoder.penalty_weight": weight})
        for weight in (0, 10)
    )
    assert penalized.curves["loss"][0] > unpenalized.curves["loss"][0]


class RecordingNetwork(Network):
    """Records the trainer's calls in `calls`."""

    calls: ClassVar[list]

    def __init__(self, features, train_edges):
        super().__init__()
        self.features, self.linear = features, torch.nn.Linear(features.shape[1], 4)
        self.calls.append(("train_edges", train_edges))

    def first(self):
        self.calls.append(("first", None))
        return self.linear(self.features)

    def forward(self, first):
        self.calls.append(("train" if self.training else "eval", None))
        self.states = first * 2
        return self.states

    def train_on(self, arcs):
        self.calls.append(("train_on", arcs))

    def penalty(self, states, rng):
        assert states is self.states
        assert isinstance(rng, np.random.Generator)
        self.calls.append(("penalty", None))
        return rng.random()


@pytest.fixture
def run_recording_network(monkeypatch):
    """Return a function that trains a `RecordingNetwork`, and returns its outcome and split."""
    monkeypatch.setattr(RecordingNetwork, "calls", [], raising=False)

    def build_network(method, features, edges, sensitive, params, backend):
        return RecordingNetwork(backend.to_tensor(features), edges)

    def run_network(values):
        runner = PluginRunner()
        training = runner.plan(NETWORK_DECODER | {"decoder.edges": "fairdrop"})
        arguments = training.build_arguments(runner.get_output)
        arguments["params"] = arguments["params"].model_copy(update=values)
        with monkeypatch.context() as patches:
            patches.setattr("ray_fair.plugins.decoder.build_network", build_network)
            (outcome,) = training.load_entry()(runner.context, [arguments])
        return outcome, get_link_split(arguments["data"], 1)

    return run_network


@pytest.mark.parametrize(("edges", "redraw_count"), [("all", 0), ("dropedge", 12), ("fairdrop", 2)])
def test_trainer_calls_network_methods_in_documented_order(
    run_recording_network, edges, redraw_count
):
    outcome, split = run_recording_network({"edges": edges, "epochs": 11})
    assert len(outcome.curves["loss"]) == len(outcome.curves["val_auc"]) == 11
    (_, train_edges), *calls = RecordingNetwork.calls
    np.testing.assert_array_equal(train_edges, split.train_edges)
    names = [name for name, _ in calls if name != "train_on"]
    assert names == 12 * ["first", "eval", "train", "penalty"] + 2 * ["first", "eval"]
    samples = [set(map(tuple, arcs.tolist())) for name, arcs in calls if name == "train_on"]
    assert len(samples) == redraw_count
    assert all(
        set() < arcs < set(map(tuple, add_reverse_edges(train_edges).tolist())) for arcs in samples
    )


def test_run_error_in_network_fails_the_run(run_recording_network, monkeypatch):
    def raise_error(network, states, rng):
        raise RunError("The penalty is undefined.")

    monkeypatch.setattr(RecordingNetwork, "penalty", raise_error)
    assert run_recording_network({})[0].error == "The penalty is undefined."


@pytest.mark.parametrize(
    "decoder", [NETWORK_DECODER, {"decoder": PYG_MODEL["model"], "decoder.epochs": 3}]
)
def test_decoder_receives_no_padding_rows(decoder, monkeypatch):
    expected = PluginRunner().run(decoder)
    monkeypatch.setattr("ray_fair.nn.nodes._MIN_PADDED_ROWS", 0)
    assert PluginRunner().run(decoder).curves["loss"] == pytest.approx(expected.curves["loss"])


def test_each_decoder_run_has_separate_pack():
    assert (
        PluginRunner().plan(NETWORK_DECODER, 1).pack != PluginRunner().plan(NETWORK_DECODER, 2).pack
    )


@pytest.mark.parametrize("edges", ["all", "dropedge", "fairdrop"])
@pytest.mark.parametrize("in_channels", ["in_channels", "-1"])
def test_cached_layer_uses_sampled_edges(write_module, edges, in_channels):
    decoder = write_module(NET_SOURCE.replace("GCNConv(in_channels", f"GCNConv({in_channels}"))
    values = {"decoder": decoder, "decoder.epochs": 3, "decoder.edges": edges}
    runner = PluginRunner()
    uncached, cached = (runner.run(values | {"decoder.cached": flag}) for flag in (False, True))
    assert cached.curves == uncached.curves
