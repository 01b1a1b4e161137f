from dataclasses import replace

import pytest

from ray_fair.core.costs import DEFAULT_COST_MODEL, FLOAT_BYTES, Cost
from ray_fair.engine.estimates import estimate_resources
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.report.analysis.matching import get_expected_stats
from tests.engine.stubs import create_stub_run


def estimate_total_seconds(shared_fits):
    trainings = [
        replace(
            create_stub_run(str(index), "").training, shared_fit=shared_fit, cost=Cost(seconds=1000)
        )
        for index, shared_fit in enumerate(shared_fits)
    ]
    return estimate_resources(trainings, []).seconds


def test_runs_with_shared_fit_are_estimated_as_one_training():
    assert estimate_total_seconds(["a", "a", "b"]) == pytest.approx(2000, abs=1)
    assert estimate_total_seconds([None] * 3) == pytest.approx(3000, abs=1)


def test_device_memory_covers_features_and_hidden_layers():
    stats = replace(get_expected_stats("pokec_z"), nonzero_features=None)

    def estimate_memory(model, stats=stats, **values):
        return DEFAULT_COST_MODEL.estimate_cost(
            VICTIMS[model].params(**values), stats
        ).device_memory

    feature_bytes = FLOAT_BYTES * stats.nodes * stats.features
    assert (
        feature_bytes
        < estimate_memory("fairvgnn")
        < estimate_memory("gcn")
        < estimate_memory("gcn", layers=10)
    )
    sparse_stats = replace(stats, nonzero_features=0)
    assert estimate_memory("gcn") - estimate_memory("gcn", sparse_stats) == feature_bytes
