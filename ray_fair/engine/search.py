"""Optuna proposes configurations in fixed rounds, and the executor runs them.

A study is not persisted. Its proposals depend only on its seed and on earlier rounds' results, not
on completion order, so running the command again replays it from the store.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, get_args

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import TrialState

from ray_fair.core.errors import InputError
from ray_fair.core.objectives import is_tunable
from ray_fair.core.pareto import count_dominating_candidates, get_cost_signs
from ray_fair.core.results import Result
from ray_fair.core.seeds import derive_seed
from ray_fair.core.utility import compute_qualified_mask, get_gain, is_collapsed
from ray_fair.spaces.grid import (
    Cell,
    check_run_count,
    get_cell_size,
    iterate_probe_points,
    split_cell,
)
from ray_fair.spaces.keys import Point, get_method
from ray_fair.spaces.plan import Run, plan_point
from ray_fair.spaces.space import Space
from ray_fair.spaces.values import Range, Values
from ray_fair.storage.dataset_cache import DatasetCache

_ROUND_SIZE = 8
_MAX_SAMPLING_ATTEMPTS = 500
_PINNED_SPLIT_SEED = 1
_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}

ExecuteRuns = Callable[[Sequence[Run]], Mapping[str, Result] | None]
"""Returns results by training key, or None to stop the search."""


def run_optuna_search(space: Space, datasets: DatasetCache, execute: ExecuteRuns) -> list[Run]:
    """Run one study for each dataset, method and attack of `space`, and return the distinct runs.

    Raises:
        InputError: The space is too large, or a range is invalid for its parameter.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    conditions = [{k: v for k, v in cell.items() if not is_tunable(k)} for cell in space.cells]
    check_run_count(sum(map(get_cell_size, conditions)) * space.options.trials * len(space.seeds))
    cells = [part for cell in space.cells for part in split_cell(cell, is_tunable)]
    studies = [_Study(space, cell, datasets) for cell in cells]
    runs: list[Run] = []
    while proposed_runs := [run for study in studies for run in study.ask()]:
        runs += proposed_runs
        if (results := execute(proposed_runs)) is None:
            break
        for study in studies:
            study.tell(results)
    return list({run.key: run for run in runs}.values())


@dataclass(frozen=True)
class _Proposal:
    params: dict[str, Any]
    runs: Sequence[Run]
    """One for each seed of the space."""
    seed_count: int
    """The number of `runs` requested so far."""


@dataclass(frozen=True)
class _ScoredProposal:
    """A proposal's validation results, averaged over its requested seeds."""

    proposal: _Proposal
    objective_values: list[float]
    gain: float
    is_collapsed: bool
    """Whether any seed is collapsed or has no eligible epoch."""


class _Study:
    """One search, with Optuna's ask-and-tell interface."""

    def __init__(self, space: Space, cell: Cell, datasets: DatasetCache) -> None:
        self._space, self._datasets = space, datasets
        # Seeds may be pooled only if they share a split.
        two_seeds = replace(space, seeds=(1, 2))
        first_run, second_run = plan_point(
            two_seeds, next(iterate_probe_points(cell)), datasets.prepare_dataset
        )
        if first_run.training.split != second_run.training.split:
            cell = {**cell, "split_seed": (_PINNED_SPLIT_SEED,)}
        for point in iterate_probe_points(cell):
            self._plan_runs(point)
        self._base_point = next(iterate_probe_points(cell))
        self._distributions = {
            key: _create_distribution(key, values, self._base_point)
            for key, values in cell.items()
            if isinstance(values, Range) or len(values) > 1
        }
        self._objectives = space.get_objectives(cell)
        seed = derive_seed(space.options.search_seed, "search") % 2**32
        self._tpe_sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_ROUND_SIZE)
        self._random_sampler = optuna.samplers.RandomSampler(seed=seed)
        self._remaining_trial_count = space.options.trials
        self._seen_points: set[tuple[object, ...]] = set()
        self._pending: list[_Proposal] = []
        self._completed: list[_ScoredProposal] = []
        self._scored_by_seed_count: dict[int, list[_ScoredProposal]] = defaultdict(list)

    def ask(self) -> list[Run]:
        """Return the next runs. A round's unpruned trials finish before the next round starts."""
        if not self._pending and self._remaining_trial_count:
            study = self._create_optuna_study()
            while self._remaining_trial_count and len(self._pending) < _ROUND_SIZE:
                if proposal := self._sample_proposal(study):
                    self._pending.append(proposal)
                self._remaining_trial_count = self._remaining_trial_count - 1 if proposal else 0
        return [run for proposal in self._pending for run in proposal.runs[: proposal.seed_count]]

    def tell(self, results: Mapping[str, Result]) -> None:
        """Score the pending trials, then complete each one or double its seed count."""
        scored_proposals = [
            scored
            for proposal in self._pending
            if (scored := self._score_proposal(proposal, results))
        ]
        for scored in scored_proposals:
            self._scored_by_seed_count[scored.proposal.seed_count].append(scored)
        self._pending = []
        for scored in scored_proposals:
            proposal = scored.proposal
            if proposal.seed_count < len(proposal.runs) and not self._should_prune(scored):
                self._pending.append(replace(proposal, seed_count=2 * proposal.seed_count))
            else:
                self._completed.append(scored)

    def _score_proposal(
        self, proposal: _Proposal, results: Mapping[str, Result]
    ) -> _ScoredProposal | None:
        """Return None if a run failed, or if no run defines one of the objectives."""
        own_results = [results[run.training.key] for run in proposal.runs[: proposal.seed_count]]
        samples = [
            [result.metrics[name] for result in own_results if name in result.metrics]
            for name in self._objectives
        ]
        if any(result.error for result in own_results) or not all(samples):
            return None
        return _ScoredProposal(
            proposal,
            [statistics.fmean(values) for values in samples],
            statistics.fmean(get_gain(result.metrics) for result in own_results),
            any(result.is_degenerate or is_collapsed(result.metrics) for result in own_results),
        )

    def _should_prune(self, scored: _ScoredProposal) -> bool:
        """Return whether `scored` is unqualified, or more trials dominate it than the median one.

        With one objective, this is median pruning. Optuna's pruners do not support several.
        """
        peers = self._scored_by_seed_count[scored.proposal.seed_count]
        qualified = list(compress(peers, _find_qualified_proposals(peers)))
        if not any(peer is scored for peer in qualified):
            return True
        signs = get_cost_signs(self._objectives)
        costs = signs * np.array([peer.objective_values for peer in qualified])
        median_count = statistics.median_low(
            count_dominating_candidates(row, costs) for row in costs
        )
        return count_dominating_candidates(signs * scored.objective_values, costs) > median_count

    def _create_optuna_study(self) -> optuna.Study:
        """Return a study of the completed trials, in which the unqualified ones are infeasible.

        It is rebuilt for each round, since a higher gain can disqualify earlier trials.
        """
        study = optuna.create_study(directions=[_DIRECTIONS[d] for d in self._objectives.values()])
        qualified_mask = _find_qualified_proposals(self._completed)
        study.add_trials(
            optuna.trial.create_trial(
                values=scored.objective_values,
                params=scored.proposal.params,
                distributions=self._distributions,
                constraints={"unqualified": float(not is_qualified) + scored.is_collapsed},
            )
            for scored, is_qualified in zip(self._completed, qualified_mask, strict=True)
        )
        return study

    def _sample_proposal(self, study: optuna.Study) -> _Proposal | None:
        """Return a valid point that was not tried before, or None if the space is exhausted."""
        for attempt in range(_MAX_SAMPLING_ATTEMPTS if self._distributions else 1):
            # TPE resamples the best categorical values, so retries are uniformly random.
            study.sampler = self._random_sampler if attempt else self._tpe_sampler
            trial = study.ask(self._distributions)
            point = {**self._base_point, **trial.params}
            if (values := tuple(point.values())) not in self._seen_points:
                self._seen_points.add(values)
                # Values that are valid separately may be invalid in combination.
                with suppress(InputError):
                    runs = self._plan_runs(point)
                    seed_count = 1 if self._space.options.prune else len(runs)
                    return _Proposal(trial.params, runs, seed_count)
            study.tell(trial, state=TrialState.FAIL)
        return None

    def _plan_runs(self, point: Point) -> list[Run]:
        return plan_point(self._space, point, self._datasets.prepare_dataset)


def _find_qualified_proposals(proposals: Sequence[_ScoredProposal]) -> np.ndarray:
    return compute_qualified_mask([p.gain for p in proposals], [p.is_collapsed for p in proposals])


def _create_distribution(key: str, values: Values, point: Point) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    owner, _, name = key.partition(".")
    fields = get_method(owner, point).params.model_fields
    annotations = (f.annotation for f_name, f in fields.items() if name in (f_name, f.alias))
    annotation: Any = next(annotations, Any)
    if annotation is Any:
        # The type of an unannotated user parameter is inferred from its range.
        numbers = values.low, values.high, values.step or 1.0
        is_integer = numbers[:2] != (0, 1) and all(number.is_integer() for number in numbers)
        annotation = int if is_integer else float
    if float in (annotation, *get_args(annotation)):
        return FloatDistribution(values.low, values.high, log=values.log, step=values.step)
    if not (values.step or 1.0).is_integer():
        raise InputError(f"{key} is an integer, so its step cannot be {values.step}.")
    return IntDistribution(int(values.low), int(values.high), values.log, int(values.step or 1))
