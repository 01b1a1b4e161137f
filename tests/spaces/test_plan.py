from collections import Counter
from dataclasses import replace

import pytest

from ray_fair.core.stages import list_ancestors
from ray_fair.data.sources import load_dataset
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.spaces.packs import form_packs, group_members
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space, load_space

BASE_VALUES = {"dataset": "synthetic_social", "model": "gcn", "attack": "nifa"}
STATS = load_dataset("synthetic_social").stats


def plan_runs(space, checksum="data"):
    return plan_grid(space, lambda dataset: (checksum, STATS))


def get_keys(changes=(), seed=1, checksum="data"):
    (run,) = plan_runs(create_single_run_space({**BASE_VALUES, **dict(changes)}, seed), checksum)
    return run.key, run.training.key


@pytest.mark.parametrize(
    "changes",
    [{"model.lr": 1e-3}, {"device": "cpu"}, {"resources.pack": 2}, {"model.epochs": 5e2}],
)
def test_equivalent_settings_have_equal_keys(changes):
    assert get_keys(changes) == get_keys()


@pytest.mark.parametrize(
    "arguments",
    [
        {"changes": {"model.lr": 4e-3}},
        {"changes": {"attack.beta": 3}},
        {"changes": {"protocol": "paper"}},
        {"changes": {"split_seed": 7}},
        {"seed": 2},
        {"checksum": "edited"},
    ],
)
def test_different_inputs_change_both_keys(arguments):
    assert not set(get_keys(**arguments)) & set(get_keys())


def test_method_version_changes_both_keys(monkeypatch):
    original_keys = get_keys()
    monkeypatch.setitem(VICTIMS, "gcn", replace(VICTIMS["gcn"], version=99))
    assert not set(get_keys()) & set(original_keys)


def test_grid_shares_one_attack_per_seed_and_has_distinct_names():
    runs = plan_runs(load_space("fairvgnn_grid", overrides={"dataset": "dblp"}))
    stage_counts = Counter(stage.name for stage in list_ancestors(run.training for run in runs))
    assert (len(runs), stage_counts) == (480, {"data": 1, "uncertainty": 10, "nifa": 10})
    assert len({run.name.rpartition(" [")[0] for run in runs}) == 48


@pytest.mark.parametrize("max_size", [None, 1, 5])
def test_packs_contain_each_training_once(max_size):
    trainings = [run.training for run in plan_runs(load_space("fairvgnn_grid", "quick"))]
    packs = form_packs([*trainings, *trainings], max_size)
    assert sorted(training.key for pack in packs for training in pack) == sorted(
        training.key for training in trainings
    )
    for pack in packs:
        assert len(group_members(pack)) <= (max_size or pack[0].pack_size)
        assert len({training.pack for training in pack}) == 1


@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ({}, {"attack"}),
        ({"model.lr": 1e-3, "protocol": "strict", "setting": "poisoning"}, {"attack"}),
        ({"model.lr": 0.5, "split_seed": 7}, {"attack", "model.lr", "split_seed"}),
        ({"attack": "none", "dataset.nodes": 321}, {"dataset.nodes"}),
        # The default of model.epochs is 1000 on Pokec, and 500 elsewhere.
        ({"dataset": "pokec_z", "attack": "none", "model.epochs": 1000}, set()),
        ({"dataset": "pokec_z", "attack": "none", "model.epochs": 500}, {"model.epochs"}),
    ],
)
def test_default_keys_exclude_non_default_values(point, expected):
    (run,) = plan_runs(create_single_run_space(BASE_VALUES | point, 1))
    assert run.values.keys() - run.default_keys == {"dataset", "model", *expected}


def test_datasets_with_equal_file_names_have_distinct_runs_and_names(tmp_path):
    for year in ("2019", "2020"):
        (tmp_path / year).mkdir()
        (tmp_path / year / "graph.yaml").touch()
    space_path = tmp_path / "study.yaml"
    space_path.write_text("space: {dataset: [2019/graph.yaml, 2020/graph.yaml], model: gcn}")
    names = [run.name.rpartition(" [")[0] for run in plan_runs(load_space(str(space_path)))]
    assert names == ["2019/graph.yaml gcn", "2020/graph.yaml gcn"]
