"""The entry point of node runs: train a pack's models as a batch, then evaluate each run."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ray_fair.core.registry import Protocol
from ray_fair.core.stages import RunOutput, StageContext, StageOutput
from ray_fair.core.utility import GAIN, MIN_GAIN, is_collapsed
from ray_fair.data.dataset import VAL, Dataset
from ray_fair.metrics.node import evaluate_logits, is_constant
from ray_fair.nn.backend import Backend
from ray_fair.node.defenses.protection import (
    Protection,
    build_perturbed_graph,
    build_perturbed_task,
)
from ray_fair.node.diagnostics import (
    DegreeBins,
    compute_attack_metrics,
    compute_group_metrics,
    compute_oversmoothing_metrics,
)
from ray_fair.node.fit import Diverged, Fit
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.locality import renumber_tasks
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.selection import compute_gains
from ray_fair.node.settings import SETTINGS
from ray_fair.node.task import NodeSplit, Task, split_nodes
from ray_fair.node.training import NodeRun, create_model, train_models
from ray_fair.plugins.model import train_user_model

Arguments = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class _EvaluationContext:
    """The evaluation data that the runs of one attack and setting share."""

    splits: Mapping[str, tuple[Graph, NodeSplit]]
    bins: DegreeBins
    groups: Sequence[str]
    protocol: Protocol
    shared_metrics: Mapping[str, float]
    """The metrics that do not depend on the model."""


class _InputCache:
    """Builds each dataset, graph and split of a pack once, so that its runs share the objects."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._datasets: dict[StageOutput, tuple[Dataset, Graph]] = {}
        self._splits: dict[tuple[StageOutput, int | None], list[NodeSplit]] = {}
        self._tasks: dict[Hashable, Task] = {}

    def get_dataset(self, run: Arguments) -> tuple[Dataset, Graph]:
        """Return the run's dataset and its clean graph."""
        if (data := run["data"]) not in self._datasets:
            dataset = Dataset.from_arrays(data.arrays)
            self._datasets[data] = dataset, Graph.from_dataset(dataset)
        return self._datasets[data]

    def get_splits(self, run: Arguments) -> list[NodeSplit]:
        """Return the training, validation and test nodes."""
        if (key := (run["data"], run["split"])) not in self._splits:
            dataset, _ = self.get_dataset(run)
            split_indices = split_nodes(dataset, run["split"])
            self._splits[key] = [
                NodeSplit.from_dataset(dataset, nodes, self._backend) for nodes in split_indices
            ]
        return self._splits[key]

    def get_task(self, run: Arguments) -> Task:
        training_attack = run.get("attack") if SETTINGS[run["setting"]].attacks_training else None
        if (
            key := (run["data"], run["split"], training_attack, run.get("defense"))
        ) not in self._tasks:
            (_, graph), (train, val, _) = self.get_dataset(run), self.get_splits(run)
            clean_task = Task(graph=graph, train=train, val=val, backend=self._backend)
            self._tasks[key] = build_perturbed_task(
                clean_task, _load_edit(training_attack), _load_defense(run)
            )
        return self._tasks[key]


def train_pack(context: StageContext, runs: Sequence[Arguments]) -> list[RunOutput]:
    """Train the distinct models of `runs` as one batch, then evaluate each run in its setting."""
    inputs = _InputCache(Backend(context.device))
    keys = [(inputs.get_task(run), run["params"], run["seed"]) for run in runs]
    distinct_runs = {key: NodeRun(*key) for key in keys}
    fits = dict(
        zip(distinct_runs, _train_runs(context, runs[0], list(distinct_runs.values())), strict=True)
    )

    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        groups[inputs.get_task(run), run.get("attack"), run["setting"]].append(index)
    outputs: dict[int, RunOutput] = {}
    for indices in groups.values():
        evaluation = _prepare_evaluation(inputs, runs[indices[0]])
        outputs |= {index: _evaluate_fit(fits[keys[index]], evaluation) for index in indices}
    return [outputs[index] for index in range(len(runs))]


def _train_runs(
    context: StageContext, shared_arguments: Arguments, runs: Sequence[NodeRun]
) -> list[Fit | Diverged]:
    model, protocol = shared_arguments["model"], shared_arguments["protocol"]
    if not isinstance(model, str):
        return [train_user_model(model, run, protocol) for run in runs]
    if VICTIMS[model].renumbers_nodes and context.device == "cpu":
        tasks = renumber_tasks([run.task for run in runs])
        runs = [replace(run, task=task) for run, task in zip(runs, tasks, strict=True)]
    model_class = VICTIMS[model].load_entry()
    return train_models([create_model(model_class, run) for run in runs], runs, protocol, context)


def _prepare_evaluation(inputs: _InputCache, run: Arguments) -> _EvaluationContext:
    dataset, clean_graph = inputs.get_dataset(run)
    # The metrics are hundreds of scalars, so they are computed on the host.
    val, test = (
        NodeSplit.from_dataset(dataset, split.nodes, Backend())
        for split in inputs.get_splits(run)[VAL:]
    )
    task, edit, setting = (
        inputs.get_task(run),
        _load_edit(run.get("attack")),
        SETTINGS[run["setting"]],
    )
    graph = task.graph
    if edit and setting.attacks_training != setting.attacks_test:
        # If the attack rescales features, the test graph uses the training graph's ranges.
        ranges = (edit if setting.attacks_training else Edit()).ranges
        test_edit = replace(edit if setting.attacks_test else Edit(), ranges=ranges)
        graph = build_perturbed_graph(clean_graph, test_edit, _load_defense(run))
    return _EvaluationContext(
        splits={"val": (task.graph, val), "test": (graph, test)},
        bins=DegreeBins(clean_graph, test),
        groups=dataset.group_names,
        protocol=run["protocol"],
        shared_metrics=compute_attack_metrics(clean_graph, edit, test)
        | _collect_stage_metrics(run),
    )


def _load_edit(attack: StageOutput | None) -> Edit | None:
    return Edit.from_output(attack) if attack else None


def _load_defense(run: Arguments) -> Protection | None:
    return Protection.from_output(run["defense"]) if "defense" in run else None


def _collect_stage_metrics(run: Arguments) -> dict[str, float]:
    return {
        f"{role}_{name}": float(value)
        for role in ("attack", "defense")
        if role in run
        for name, value in run[role].metrics.items()
    }


@torch.no_grad()
def _evaluate_fit(fit: Fit | Diverged, evaluation: _EvaluationContext) -> RunOutput:
    if isinstance(fit, Diverged):
        return RunOutput(error=f"Training diverged at epoch {fit.epoch + 1}. Lower model.lr.")
    metrics, notes, logits = {"selected_epoch": fit.epoch + 1.0}, dict(fit.notes), {}
    for name, (graph, split) in evaluation.splits.items():
        logits[name] = fit.logits(graph, split.nodes).cpu()
        if not logits[name].isfinite().all():
            return RunOutput(
                error=f"The {name} logits overflowed. Lower model.lr or scale features."
            )
        values, reasons = evaluate_logits(logits[name], split.truth, evaluation.protocol)
        metrics |= {f"{name}_{metric}": value for metric, value in values.items()}
        notes |= {f"{name}_{metric}": reason for metric, reason in reasons.items()}
        if name == "val":
            gain, min_gain = compute_gains(values, split.truth.count_classes())
            metrics |= {GAIN: float(gain), MIN_GAIN: float(min_gain)}
    if is_constant(logits["test"]):
        notes["constant_on_test"] = "every test node has the same predicted class"
    bin_metrics, reasons = evaluation.bins.compute_metrics(logits["test"], evaluation.protocol)
    graph, test = evaluation.splits["test"]
    metrics |= compute_group_metrics(logits["test"], test, evaluation.protocol)
    if fit.hidden:
        metrics |= compute_oversmoothing_metrics(fit.hidden(graph, test.nodes))
    return RunOutput(
        metrics={**metrics, **bin_metrics, **evaluation.shared_metrics},
        groups=evaluation.groups,
        curves=fit.curves,
        notes=notes | reasons,
        collapsed=is_collapsed(metrics),
    )
