"""Antidote (the NIFA reproduction): NIFA's injection, optimized to decrease the fairness gaps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.injection import InjectionRun, create_injection_model, fit_injection
from ray_fair.node.attacks.nifa import create_injection_run, get_target_pool
from ray_fair.node.attacks.packs import PackInputs, compute_pack
from ray_fair.node.attacks.params import InjectionParams
from ray_fair.node.defenses.protection import Protection, build_perturbed_task, shift_new_nodes
from ray_fair.node.graph import Edit


class _AntidoteRun(NamedTuple):
    injection: InjectionRun
    masking: Protection
    clean_node_count: int


def _create_run(
    inputs: PackInputs,
    *,
    data: StageOutput,
    uncertainty: StageOutput,
    attack: StageOutput | None = None,
    masking: StageOutput | None = None,
    params: InjectionParams,
    split: int | None,
    seed: int,
) -> _AntidoteRun:
    (dataset, graph), clean_task = inputs.get_dataset(data), inputs.create_task(data, split)
    masking_protection = Protection.from_output(masking) if masking else Protection()
    task = build_perturbed_task(
        clean_task, Edit.from_output(attack) if attack else None, masking_protection
    )
    pool = get_target_pool(dataset, clean_task, params.pool)
    scores = uncertainty.arrays["uncertainty"]
    injection = create_injection_run(task, pool, scores, params, seed, stream_prefix="antidote ")
    return _AntidoteRun(replace(injection, minimizes_gaps=True), masking_protection, len(graph))


def _create_output(run: _AntidoteRun, edit: Edit) -> StageOutput:
    node_count = len(run.injection.task.graph)
    shifted = shift_new_nodes(edit, node_count, run.clean_node_count - node_count)
    return replace(run.masking, edit=shifted).to_output()


def compute_protections(
    context: StageContext, members: Sequence[Mapping[str, Any]]
) -> list[StageOutput | RunError]:
    """Stage entry point: return a `Protection` output or a `RunError` for each member."""

    def fit_runs(runs: Sequence[_AntidoteRun]) -> list[Edit | RunError]:
        injections = [run.injection for run in runs]
        return fit_injection(create_injection_model(injections), injections, context)

    inputs = PackInputs(Backend(context.device))
    return compute_pack(members, partial(_create_run, inputs), fit_runs, _create_output)
