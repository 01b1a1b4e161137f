"""Helpers for packed stages: cached inputs, and error isolation between the members of a pack."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageOutput
from ray_fair.data.dataset import Dataset
from ray_fair.nn.backend import Backend
from ray_fair.node.graph import Graph
from ray_fair.node.task import NodeSplit, Task, split_nodes


class PackInputs:
    """Builds each dataset and its clean graph once, so that a pack's members share them."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._datasets: dict[StageOutput, tuple[Dataset, Graph]] = {}

    def get_dataset(self, data: StageOutput) -> tuple[Dataset, Graph]:
        """Return the dataset and the clean graph of the data stage output `data`."""
        if data not in self._datasets:
            dataset = Dataset.from_arrays(data.arrays)
            self._datasets[data] = dataset, Graph.from_dataset(dataset)
        return self._datasets[data]

    def create_task(self, data: StageOutput, split: int | None) -> Task:
        """Return the task on the clean graph, for the split seed `split` (None: predefined)."""
        dataset, graph = self.get_dataset(data)
        train, val = (
            NodeSplit.from_dataset(dataset, nodes, self.backend)
            for nodes in split_nodes(dataset, split)[:2]
        )
        return Task(graph=graph, train=train, val=val, backend=self.backend)


def compute_pack[Run, Result](
    members: Sequence[Mapping[str, Any]],
    create_run: Callable[..., Run],
    fit_runs: Callable[[list[Run]], Sequence[Result | RunError]],
    create_output: Callable[[Run, Result], StageOutput],
) -> list[StageOutput | RunError]:
    """Call `create_run(**member)` for each member, and then `fit_runs` once.

    A `RunError` that `create_run` raises or that `fit_runs` returns fails only its member.
    """
    runs: dict[int, Run] = {}
    outputs: dict[int, StageOutput | RunError] = {}
    for index, member in enumerate(members):
        try:
            runs[index] = create_run(**member)
        except RunError as error:
            outputs[index] = error
    results = fit_runs(list(runs.values())) if runs else []
    for (index, run), result in zip(runs.items(), results, strict=True):
        outputs[index] = result if isinstance(result, RunError) else create_output(run, result)
    return [outputs[index] for index in range(len(members))]
