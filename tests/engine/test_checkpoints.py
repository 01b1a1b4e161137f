"""A pack of several seeds that is interrupted continues from its checkpoint."""

from functools import partial

import numpy as np
import pytest

from ray_fair.core.stages import list_ancestors
from ray_fair.engine.worker import Worker
from ray_fair.spaces.packs import form_packs
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space
from ray_fair.storage.contexts import StoredContext
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.training import checkpoints

FAIRVGNN = {"model": "fairvgnn", "model.masks": 2, "model.eps": [0.1, 1]}
FAIRVGNN |= {"model.d_epochs": 1, "model.g_epochs": 1, "model.c_epochs": 1}
NIFA = {"attack": "nifa", "attack.hidden": 8, "attack.uncertainty_steps": 70}
NIFA |= {"attack.rounds": 3, "attack.steps": 3}


@pytest.fixture
def store(paths):
    return Store(paths.store)


@pytest.fixture
def plan_trainings(paths, store, write_space):
    def plan_space(values):
        space = load_space(write_space(values, seeds="1-3"))
        return [
            run.training for run in plan_grid(space, DatasetCache(paths, store).prepare_dataset)
        ]

    return plan_space


@pytest.fixture
def compute_with_and_without_interrupt(store, monkeypatch):
    """A function that returns the results of an uninterrupted call and of a resumed call."""
    monkeypatch.setattr(checkpoints.Checkpointer, "is_due", lambda *_, **__: True)
    save_checkpoint, save_calls = StoredContext.save_checkpoint, []

    def compute_expected_and_resumed(function, interrupted_save_number):
        interrupt_save_count = None

        def save_checkpoint_and_interrupt(*arguments):
            save_checkpoint(*arguments)
            save_calls.append(None)
            if len(save_calls) == interrupt_save_count:
                raise KeyboardInterrupt

        monkeypatch.setattr(StoredContext, "save_checkpoint", save_checkpoint_and_interrupt)
        save_calls.clear()
        expected = function()
        save_count = len(save_calls)
        interrupt_save_count = save_count + interrupted_save_number
        with pytest.raises(KeyboardInterrupt):
            function()
        resumed = function()
        assert len(save_calls) == 2 * save_count, "the work before the checkpoint was repeated"
        assert not [name for name in store.files.list_file_sizes("stages") if "checkpoint" in name]
        return expected, resumed

    return compute_expected_and_resumed


@pytest.mark.parametrize("interrupted_save_number", [1, 2])
@pytest.mark.parametrize("values", [{"model": "gcn", "model.dropout": 0.5}, FAIRVGNN])
def test_resumed_runs_have_identical_results(
    values, interrupted_save_number, plan_trainings, compute_with_and_without_interrupt, store
):
    (pack,) = form_packs(plan_trainings(values | {"model.epochs": 70, "model.lr": 0.05}), 6)
    worker = Worker(store, "cpu")
    expected, resumed = compute_with_and_without_interrupt(
        lambda: worker.train_pack(pack), interrupted_save_number
    )
    assert [(output.metrics, output.curves) for output in resumed] == [
        (output.metrics, output.curves) for output in expected
    ]


def test_resumed_attack_stages_have_identical_arrays(
    plan_trainings, compute_with_and_without_interrupt, store
):
    packs = form_packs([stage for stage in list_ancestors(plan_trainings(NIFA)) if stage.entry], 3)
    assert [(pack[0].name, len(pack)) for pack in packs] == [("uncertainty", 3), ("nifa", 3)]
    for pack in packs:
        expected, resumed = compute_with_and_without_interrupt(
            partial(Worker(store, "cpu").compute_pack, pack), 1
        )
        np.testing.assert_equal(
            [stage_output.arrays for stage_output in resumed],
            [stage_output.arrays for stage_output in expected],
        )
