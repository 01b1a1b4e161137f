"""Plans and computes runs in memory, with no store, Ray or MLflow."""

import json
import os
from pathlib import Path

import pytest
import torch

from ray_fair.core.configuration import Configuration, resolve_choice
from ray_fair.core.stages import (
    StageContext,
    StageOutput,
    compute_output,
    compute_outputs,
    create_data_stage,
)

SNAPSHOT_DIRECTORY = Path(__file__).parent / "pinned"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class InMemoryRunner:
    """Plans and trains the runs of one task, such as `node_plan`, on one dataset."""

    def __init__(self, dataset, planner, name="small", device="cpu"):
        self.dataset, self.planner, self.name = dataset, planner, name
        self.context = StageContext(device)
        self.data = create_data_stage(dataset.checksum)
        self.outputs = {self.data.key: StageOutput(dataset.to_arrays())}

    def plan(self, values, seed=1):
        return self.planner.plan_run(self.build_configuration(values), seed)

    def build_configuration(self, values):
        values = {**self.planner.DEFAULT_CHOICES, **values}
        stats = self.dataset.stats
        return Configuration(
            dataset=self.name,
            data=self.data,
            dataset_stats=stats,
            protocol=values.get("protocol", "strict"),
            split_seed=values.get("split_seed"),
            choices={
                key: resolve_choice(
                    key, values[key], catalog[values[key]], values, self.name, stats
                )
                for key, catalog in self.planner.CATALOGS.items()
            },
        )

    def get_output(self, stage):
        if stage.key not in self.outputs:
            self.outputs[stage.key] = compute_output(self.context, stage, self.get_output)
        return self.outputs[stage.key]

    def compute_pack(self, stages):
        """Compute `stages` in one call, uncached. Return an output or a `RunError` for each."""
        return compute_outputs(self.context, stages, self.get_output)

    def train(self, pack):
        return pack[0].load_entry()(
            self.context, [run.build_arguments(self.get_output) for run in pack]
        )

    def run(self, values, seed=1):
        return self.train([self.plan(values, seed)])[0]


def require_real_data(name):
    """Return the directory `RAY_FAIR_DATA`, or skip the test if it lacks the dataset `name`."""
    directory = os.environ.get("RAY_FAIR_DATA")
    if not directory or not (Path(directory) / name).is_dir():
        pytest.skip(f"RAY_FAIR_DATA does not hold {name}")
    return Path(directory).resolve()


def assert_matches_snapshot(name, version, numbers):
    """Fail if a method's numbers changed while its version did not.

    After increasing a version, run the test once with RAY_FAIR_PIN=1 to record the new numbers.
    """
    path = SNAPSHOT_DIRECTORY / f"{name}.json"
    snapshot = json.loads(path.read_text()) if path.exists() else {}
    if snapshot.get("version") != version:
        assert os.environ.get("RAY_FAIR_PIN"), f"record version {version} with RAY_FAIR_PIN=1"
        snapshot = {"version": version, "numbers": [float(number) for number in numbers]}
        path.write_text(json.dumps(snapshot) + "\n")
    assert [float(number) for number in numbers] == pytest.approx(
        snapshot["numbers"], rel=2e-3, abs=1e-5
    ), f"{name} differs from its snapshot: increase its version to invalidate stored results"
