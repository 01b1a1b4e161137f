"""Runs and results for tests of tracking, and a query of MLflow that bypasses ray_fair."""

from dataclasses import replace

from mlflow import MlflowClient

from ray_fair.core.results import Result
from ray_fair.core.stages import compute_digest
from tests.engine.stubs import create_stub_run


def make_run(name="a", seed=1, *, values=(), **fields):
    """Return a stub run with additional `values`. The configuration key covers `fields`."""
    stub = create_stub_run(name, "", seed=seed)
    all_values = {**stub.values, **dict(values)}
    key = compute_digest([all_values, {name: str(value) for name, value in fields.items()}])
    return replace(stub, values=all_values, configuration_key=key, **fields)


def make_result(accuracy=0.5, metrics=(), **fields):
    return Result(name="", ended=1e9, metrics={"val_accuracy": accuracy, **dict(metrics)}, **fields)


def search_records(paths, kind, experiment_name="study"):
    client = MlflowClient(paths.tracking_uri)
    experiment_id = client.get_experiment_by_name(experiment_name).experiment_id
    return client.search_runs([experiment_id], f"tags.`ray_fair.kind` = '{kind}'")
