import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GCNConv

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import derive_seed
from ray_fair.data.dataset import TEST
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.catalog import ATTACKS
from ray_fair.node.defenses.catalog import DEFENSES
from ray_fair.node.task import Task
from tests.node.factories import make_dataset, make_quick_values, randomize_labels
from tests.plugins.runner import (
    ATTACK,
    DEFENSE,
    LOOP_MODEL,
    NET_SOURCE,
    NODE_MODEL,
    PACKAGE_MODEL,
    PYG_MODEL,
    SHORT_TRAINING,
    PluginRunner,
    get_scores,
)

parametrize_model = pytest.mark.parametrize(
    "model",
    [PYG_MODEL, PACKAGE_MODEL, LOOP_MODEL, NODE_MODEL],
    ids=["file", "package", "loop", "node_model"],
)


def remove_model_keys(values):
    return {key: value for key, value in values.items() if not key.startswith("model")}


def test_module_matches_plain_pyg_loop(write_module):
    dataset = make_dataset()
    outcome = PluginRunner(dataset).run(
        {"model": write_module(NET_SOURCE), **SHORT_TRAINING, "model.weight_decay": 0.1}
    )

    task, x = Task.from_dataset(dataset, 1, Backend()), torch.tensor(dataset.features)
    edge_index = torch.tensor(np.concatenate([dataset.edges, dataset.edges[:, ::-1]]).T)
    torch.manual_seed(derive_seed(1, "victim", "initialisation"))
    conv = GCNConv(x.shape[1], 2)
    optimizer, losses, accuracies = (
        torch.optim.Adam(conv.parameters(), 0.03, weight_decay=0.1),
        [],
        [],
    )
    for _ in range(6):
        optimizer.zero_grad()
        loss = cross_entropy(conv(x, edge_index)[task.train.nodes], task.train.truth.labels)
        loss.backward()
        optimizer.step()
        predicted = conv(x, edge_index)[task.val.nodes].argmax(1)
        losses.append(loss.item())
        accuracies.append((predicted == task.val.truth.labels).double().mean().item())
    assert outcome.curves["train_loss"] == pytest.approx(losses, rel=1e-4)
    assert outcome.metrics["val_accuracy"] == pytest.approx(max(accuracies))


def test_copied_gcn_matches_builtin_without_penalty():
    runner, values = (
        PluginRunner(),
        {"model.epochs": 40, "model.dropout": 0.3, "model.selection": "last"},
    )
    built_in = runner.run(NODE_MODEL | values | {"model": "gcn"})
    copied, penalized = (runner.run(NODE_MODEL | values | {"model.penalty": p}) for p in (0, 20))
    assert get_scores(copied) == pytest.approx(get_scores(built_in), rel=1e-4)
    assert copied.curves["train_loss"] == pytest.approx(built_in.curves["train_loss"], rel=1e-4)
    assert penalized.curves["train_loss"][0] > copied.curves["train_loss"][0]
    assert get_scores(penalized) != get_scores(copied)


def test_node_model_supports_torch_layers_and_scalar_loss(write_module):
    code = """
    from ray_fair import nn
    class Net(NodeModel):
        def __init__(self, in_channels, out_channels):
            super().__init__(hop_count=1)
            self.conv, self.head = nn.GCNConv(in_channels, 8), torch.nn.Linear(8, out_channels)

        def forward(self, x, blocks):
            return self.head(self.conv(x, blocks[0]).relu())

        def compute_loss(self, logits, train):
            return super().compute_loss(logits, train).mean()
    """
    outcome = PluginRunner().run(
        {"model": write_module(code), **SHORT_TRAINING, "model.epochs": 20}
    )
    assert outcome.metrics["test_accuracy"] > 0.8


def test_module_supports_selection_rule():
    outcome = PluginRunner().run(PYG_MODEL | {"model.epochs": 40, "model.selection": "last"})
    assert outcome.metrics["selected_epoch"] == 40


def test_module_argument_overrides_selection_key(write_module):
    arguments = "selection='top', tolerance=5, fairness_weight=0.25"
    model = {
        "model": write_module(NET_SOURCE.replace("cached=False", f"cached=False, {arguments}")),
        **SHORT_TRAINING,
    }
    training = PluginRunner().plan(model | {"model.selection": "random"})
    expected = {"cached": False, "selection": "random", "tolerance": 5, "fairness_weight": 0.25}
    assert training.settings["model"].keywords == expected
    assert training.settings["params"].selection == "accuracy"


@parametrize_model
def test_result_depends_only_on_seed(model):
    first = PluginRunner().run(model)
    torch.rand(3)
    state = torch.get_rng_state()
    repeated = PluginRunner().run(model)
    assert (get_scores(repeated), repeated.curves) == (get_scores(first), first.curves)
    assert torch.equal(torch.get_rng_state(), state)
    assert PluginRunner().run({**model, "split_seed": 1}, seed=2).curves != first.curves
    assert first.metrics["test_accuracy"] > 0.6


def test_seeds_global_generators_and_redirects_stdout(write_module, capsys):
    code = """
    import random
    def train_random_model(task):
        print("training")
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        return Fit(logits=lambda g, n: torch.rand(len(n), 2), epoch=0, curves={"draws": draws})
    """
    model = {"model": write_module(code, "train_random_model")}
    first = PluginRunner().run(model)
    random.random(), np.random.rand(), torch.rand(())
    repeated, other = PluginRunner().run(model), PluginRunner().run(model, seed=2)
    assert (repeated.curves, get_scores(repeated)) == (first.curves, get_scores(first))
    assert not set(other.curves["draws"]) & set(first.curves["draws"])
    assert capsys.readouterr() == ("", "training\n" * 3)


@parametrize_model
def test_validation_metrics_ignore_test_labels(model):
    values = model | ATTACK | DEFENSE
    original, other = (
        PluginRunner(data).run(values)
        for data in (make_dataset(), randomize_labels(make_dataset(), [TEST]))
    )
    assert get_scores(original, "val_") == get_scores(other, "val_")
    assert get_scores(original, "test_") != get_scores(other, "test_")


def test_module_supports_every_attack_and_defense():
    runner = PluginRunner()
    clean = runner.run(PYG_MODEL).curves["train_loss"]
    for key, catalog in (("attack", ATTACKS), ("defense", DEFENSES)):
        for name in catalog.keys() - {"none"}:
            outcome = runner.run(PYG_MODEL | remove_model_keys(make_quick_values(**{key: name})))
            assert outcome.error is None, name
            assert outcome.curves["train_loss"] != clean, name


def test_cached_layer_uses_attacked_graph_under_evasion(write_module):
    runner, model = PluginRunner(), {"model": write_module(NET_SOURCE), **SHORT_TRAINING}
    attack = write_module(
        "remove_edges = lambda task: Edit(removed=task.graph.edges)", "remove_edges", "attack.py"
    )
    evasion = model | {"attack": attack, "setting": "evasion"}
    clean, attacked = runner.run(model), runner.run(evasion)
    assert get_scores(attacked, "val_") == get_scores(clean, "val_")
    assert get_scores(attacked, "test_") != get_scores(clean, "test_")
    assert get_scores(runner.run(evasion | {"model.cached": True})) == get_scores(attacked)


def test_supports_sparse_features_multiclass_and_lazy_layers(write_module):
    lazy = write_module(NET_SOURCE.replace("GCNConv(in_channels", "GCNConv(-1"))
    outcome = PluginRunner(make_dataset("sparse", class_count=3)).run(
        {"model": lazy, **SHORT_TRAINING, "model.epochs": 20}
    )
    assert outcome.metrics["test_accuracy"] > 0.45
    assert outcome.curves["train_loss"][-1] < outcome.curves["train_loss"][0] / 2


def test_reports_wrong_output_shape(write_module):
    model = write_module(
        NET_SOURCE.replace("in_channels, out_channels, cached=cached", "in_channels, 5")
    )
    with pytest.raises(RunError, match=r"Net returned shape \(160, 5\).*\(160, 2\)"):
        PluginRunner().run({"model": model})
