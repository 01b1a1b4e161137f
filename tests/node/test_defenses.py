from dataclasses import replace

import numpy as np
import pytest

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import TEST, TRAIN, VAL
from ray_fair.nn.backend import Backend
from ray_fair.node.defenses.protection import Protection, build_perturbed_graph
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.models import gcn
from ray_fair.node.task import Task, split_nodes
from ray_fair.node.training import NodeRun, create_model, train_models
from tests.node.factories import GCN_VALUES, make_dataset, make_node_runner, make_quick_values


def plan_run(runner, defense, attack="nifa", **overrides):
    return runner.plan(make_quick_values(attack=attack, defense=defense, **overrides))


def compute_protection(runner, run):
    return Protection.from_output(runner.get_output(run.parents["defense"]))


def test_masking_keeps_the_least_uncertain_training_nodes():
    runner = make_node_runner()
    run = plan_run(runner, "masking")
    uncertainty = runner.get_output(run.parents["defense"].parents["uncertainty"]).arrays[
        "uncertainty"
    ]
    masked = compute_protection(runner, run).masked
    kept = np.setdiff1d(split_nodes(runner.dataset, 1)[TRAIN], masked)
    assert uncertainty[kept].max() < uncertainty[masked].min()


@pytest.mark.parametrize("defense", ["masking", "both"])
def test_masked_labels_affect_neither_antidote_nor_the_victim(defense):
    runner = make_node_runner()
    run = plan_run(runner, defense, "none")
    expected, masked = runner.train([run])[0], compute_protection(runner, run).masked
    labels = runner.dataset.labels.copy()
    labels[masked] = 1 - labels[masked]
    runner.outputs[runner.data.key] = StageOutput(
        replace(runner.dataset, labels=labels).to_arrays()
    )
    del runner.outputs[run.parents["defense"].key]
    np.testing.assert_equal(vars(runner.train([run])[0]), vars(expected))


def test_masking_with_zero_eta_equals_no_defense():
    masked = make_node_runner().run(
        make_quick_values(attack="nifa", defense="masking") | {"defense.eta": 0}
    )
    assert masked.curves == make_node_runner().run(make_quick_values(attack="nifa")).curves


def test_masking_every_node_of_a_predefined_split_raises_run_error():
    split = np.where(np.arange(160) % 2, VAL, TEST)
    split[np.flatnonzero(make_dataset().labels >= 0)[:2]] = TRAIN
    with pytest.raises(RunError, match="masks all 2 training nodes"):
        make_node_runner(replace(make_dataset(), split=split)).run(
            make_quick_values(defense="masking")
        )


@pytest.mark.parametrize(
    ("protocol", "attack", "setting", "source"),
    [
        ("strict", "nifa", "poisoning", "attacked"),
        ("strict", "nifa", "true_poisoning", "attacked"),
        ("strict", "nifa", "evasion", "clean"),
        ("paper", "nifa", "poisoning", "attacker"),
        ("paper", "fagnn", "evasion", "attacker"),
        ("paper", "fagnn", "poisoning", "attacked"),
        ("paper", "nifa_u", "poisoning", "attacked"),
    ],
)
def test_masking_uncertainty_source_depends_on_protocol_and_setting(
    protocol, attack, setting, source
):
    run = plan_run(make_node_runner(), "masking", attack, protocol=protocol, setting=setting)
    nifa = (
        make_node_runner()
        .plan(make_quick_values(attack="nifa", protocol=protocol))
        .parents["attack"]
    )
    uncertainty = run.parents["defense"].parents["uncertainty"]
    assert (uncertainty.key == nifa.parents["uncertainty"].key) == (source == "attacker")
    assert ("attack" in uncertainty.parents) == (source == "attacked")
    assert uncertainty.settings["every_label"] == (protocol == "paper")


def test_defenses_share_stages_and_evasion_shares_the_clean_training():
    masking, antidote, both = (
        plan_run(make_node_runner(), name).parents["defense"]
        for name in ("masking", "antidote", "both")
    )
    assert len({stage.parents["uncertainty"].key for stage in (masking, antidote, both)}) == 1
    assert both.parents["masking"].key == masking.key
    evasion, clean = (
        plan_run(make_node_runner(), "both", setting="evasion"),
        plan_run(make_node_runner(), "both", "none"),
    )
    assert (evasion.pack, evasion.shared_fit) == (clean.pack, clean.shared_fit)


@pytest.mark.parametrize("setting", ["poisoning", "evasion"])
@pytest.mark.parametrize("is_attacked", [False, True])
def test_injected_nodes_keep_their_edges_in_every_setting(setting, is_attacked):
    runner = make_node_runner()
    run, clean = plan_run(runner, "antidote", setting=setting), Graph.from_dataset(runner.dataset)
    attack = Edit.from_output(runner.get_output(run.parents["attack"]))
    defense = compute_protection(runner, run)
    graph = build_perturbed_graph(clean, attack if is_attacked else None, defense)
    injected = graph.build_adjacency()[len(clean) :]
    attack_degrees = [4] * 5 if is_attacked else []
    assert np.diff(injected.indptr).tolist() == attack_degrees + [6] * 7
    assert (
        graph.sensitive[injected.indices] == np.repeat(graph.serves, np.diff(injected.indptr))
    ).all()
    assert (graph.features[-7:] == defense.edit.features).all()


def test_antidote_features_decrease_the_gap_of_a_fixed_model():
    dataset = make_dataset(node_count=300)
    biased_groups = np.where(
        np.random.default_rng(0).random(300) < 0.5, dataset.labels, dataset.sensitive
    )
    runner = make_node_runner(replace(dataset, sensitive=biased_groups))
    task = Task.from_dataset(runner.dataset, 1, Backend())
    victim = NodeRun(task, runner.plan(GCN_VALUES).settings["params"], 1)
    (fit,) = train_models([create_model(gcn.GCN, victim)], [victim], "strict", StageContext())

    def compute_gap(beta):
        overrides = {
            "defense.nodes": 20,
            "defense.degree": 20,
            "defense.alpha": 0,
            "defense.beta": beta,
        }
        run = runner.plan(make_quick_values(defense="antidote") | overrides | {"defense.steps": 15})
        logits = fit.logits(
            build_perturbed_graph(task.graph, None, compute_protection(runner, run)),
            task.train.nodes,
        )
        margins, groups = logits[:, 1] - logits[:, 0], task.train.truth.groups
        return abs(margins[groups == 1].mean() - margins[groups == 0].mean())

    assert compute_gap(100) < compute_gap(0)


def test_antidote_defaults_are_capped_by_graph_size():
    def get_defaults(runner):
        params = runner.plan({"defense": "antidote"}).parents["defense"].settings["params"]
        return params.nodes, params.degree, params.rounds

    assert get_defaults(make_node_runner(make_dataset(node_count=4000), name="pokec_n")) == (
        300,
        100,
        20,
    )
    stats = make_dataset().stats
    candidate_count = 3 * min(stats.labelled_per_group) // 4
    assert get_defaults(make_node_runner()) == (stats.labelled // 10, candidate_count // 2 * 2, 10)
