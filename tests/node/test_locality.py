"""Reordering nodes for cache locality does not change the trained model."""

import numpy as np
import pytest

from ray_fair.core.stages import StageContext
from ray_fair.node.locality import renumber_tasks
from ray_fair.node.models.fairgat import FairGAT
from ray_fair.node.models.params import FairGATParams
from ray_fair.node.training import NodeRun, create_model, train_models
from tests.node.factories import assert_equal_to_rounding, each_layout, make_injected_task


@each_layout
@pytest.mark.parametrize("seed", range(3))
def test_renumbered_task_trains_the_same_model(layout, seed):
    task = make_injected_task(layout, seed=seed)
    renumbered, duplicate = renumber_tasks([task, task])
    assert renumbered.graph is duplicate.graph
    assert not np.array_equal(renumbered.train.nodes, task.train.nodes)

    params = FairGATParams(epochs=3, hidden=8)
    runs = [NodeRun(task, params, seed), NodeRun(renumbered, params, seed)]
    expected, actual = (
        train_models([create_model(FairGAT, run)], [run], "strict", StageContext())[0]
        for run in runs
    )
    assert actual.curves["val_accuracy"] == expected.curves["val_accuracy"]
    nodes = np.arange(len(task.graph))
    assert_equal_to_rounding(actual.logits(task.graph, nodes), expected.logits(task.graph, nodes))
