"""The search logic, with a closed-form objective instead of training."""

import math
from collections import Counter

import pytest

from ray_fair.core.results import Result
from ray_fair.engine.search import run_optuna_search
from ray_fair.spaces.space import load_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store

LEARNING_RATE_RANGE = {"model.lr": {"low": 1e-5, "high": 1, "log": True}}


def make_objective(optimal_rate):
    def evaluate_trial(values):
        accuracy = 1 - abs(math.log10(values["model.lr"] / optimal_rate)) / 10
        return {"metrics": {"val_accuracy": accuracy, "val_delta_sp": 0.1, "val_delta_eo": 0.1}}

    return evaluate_trial


@pytest.fixture
def run_search(paths, write_space):
    def search_space(search_values, evaluate_trial, trial_count, **options):
        def execute_runs(runs):
            return {
                run.training.key: Result(name="", ended=0, **evaluate_trial(run.values))
                for run in runs
            }

        space = load_space(
            write_space(search_values, search="optuna", trials=trial_count, **options)
        )
        return run_optuna_search(space, DatasetCache(paths, Store(paths.store)), execute_runs)

    return search_space


def get_learning_rates(runs):
    return [run.values["model.lr"] for run in runs]


def compute_log_distance(runs, optimal_rate):
    return sum(abs(math.log10(rate / optimal_rate)) for rate in get_learning_rates(runs)) / len(
        runs
    )


def test_search_is_deterministic_extensible_and_converges(run_search):
    def search_learning_rate(optimal_rate, trial_count, **options):
        return run_search(
            LEARNING_RATE_RANGE,
            make_objective(optimal_rate),
            trial_count,
            objectives="val_accuracy",
            **options,
        )

    low_rate_runs, high_rate_runs = search_learning_rate(1e-4, 40), search_learning_rate(0.1, 40)
    assert len(set(get_learning_rates(low_rate_runs))) == 40
    assert (
        get_learning_rates(search_learning_rate(1e-4, 14)) == get_learning_rates(low_rate_runs)[:14]
    )
    assert (
        get_learning_rates(search_learning_rate(1e-4, 14, search_seed=1))
        != get_learning_rates(low_rate_runs)[:14]
    )
    assert (
        compute_log_distance(low_rate_runs[24:], 1e-4)
        < 1
        < compute_log_distance(high_rate_runs[24:], 1e-4)
    )


def test_search_avoids_collapsed_trials(run_search):
    def evaluate_trial(values):
        is_collapsed = values["model.lr"] > 1e-2
        return {"metrics": {"val_delta_sp": 0 if is_collapsed else 0.1}, "collapsed": is_collapsed}

    later_rates = get_learning_rates(
        run_search(LEARNING_RATE_RANGE, evaluate_trial, 40, objectives="val_delta_sp")
    )[16:]
    assert sum(rate > 1e-2 for rate in later_rates) < len(later_rates) / 3


def test_search_avoids_unqualified_trials(run_search):
    def evaluate_trial(values):
        gap, gain = (0, 0.1) if values["model.lr"] > 1e-2 else (0.1, 0.5)
        return {"metrics": {"val_delta_sp": gap, "val_gain": gain}}

    runs = run_search(LEARNING_RATE_RANGE, evaluate_trial, 40, objectives="val_delta_sp")
    later_rates = get_learning_rates(runs)[16:]
    assert sum(rate > 1e-2 for rate in later_rates) < len(later_rates) / 3


def test_pruning_stops_unqualified_trials(run_search):
    gains = {0.1: 0.01, 0.2: 0.2, 0.3: 0.4, 0.4: 0.5}

    def evaluate_trial(values):
        gain = gains[values["model.lr"]]
        return {
            "metrics": {
                "val_accuracy": gain,
                "val_delta_sp": gain,
                "val_delta_eo": 0,
                "val_gain": gain,
            }
        }

    runs = run_search({"model.lr": list(gains)}, evaluate_trial, 8, seeds="1-3", prune=True)
    assert Counter(get_learning_rates(runs)) == {0.1: 1, 0.2: 1, 0.3: 3, 0.4: 3}


def test_search_continues_after_failed_and_undefined_trials(run_search):
    def evaluate_trial(values):
        return {"error": "diverged"} if values["model.lr"] > 1e-2 else {"metrics": {}}

    assert len(run_search(LEARNING_RATE_RANGE, evaluate_trial, 20)) == 20


def test_search_enumerates_lists_and_does_not_optimize_attack(run_search):
    search_values = {
        "model.lr": [0.1, 0.2, 0.3],
        "model.layers": [2, 3],
        "attack": ["none", "nifa"],
    }
    runs = run_search(search_values, make_objective(0.2), 50, seeds="1-2")
    assert len(runs) == 3 * 2 * 2 * 2
    assert {run.training.split for run in runs} == {1}
    attacks = [run.values["attack"] for run in run_search(search_values, make_objective(0.2), 4)]
    assert sorted(attacks) == ["nifa"] * 4 + ["none"] * 4


@pytest.mark.parametrize("objectives", ["val_accuracy", None])
def test_pruning_allocates_more_seeds_to_better_trials(run_search, objectives):
    runs = run_search(
        LEARNING_RATE_RANGE, make_objective(0.01), 8, seeds="1-6", prune=True, objectives=objectives
    )
    seed_counts = Counter(get_learning_rates(runs))
    rates_by_distance = sorted(seed_counts, key=lambda rate: abs(math.log10(rate / 0.01)))
    assert [seed_counts[rate] for rate in rates_by_distance] == [6, 4, 2, 2, 1, 1, 1, 1]
    assert list(seed_counts) == get_learning_rates(
        run_search(LEARNING_RATE_RANGE, make_objective(0.01), 8, objectives=objectives)
    )


def test_pruning_keeps_pareto_front_and_stops_collapsed_trial(run_search):
    def evaluate_trial(values):
        rate = values["model.lr"]
        metrics = {"val_accuracy": rate, "val_delta_sp": rate, "val_delta_eo": rate}
        return {"metrics": metrics, "collapsed": rate == 0.1}

    runs = run_search(
        {"model.lr": [0.1, 0.2, 0.3, 0.4]}, evaluate_trial, 8, seeds="1-3", prune=True
    )
    assert Counter(get_learning_rates(runs)) == {0.1: 1, 0.2: 3, 0.3: 3, 0.4: 3}


def test_range_uses_parameter_type(run_search):
    search_values = {"model.lr": {"low": 1, "high": 2}, "model.epochs": {"low": 2, "high": 9}}
    runs = run_search(search_values, make_objective(1), 10)
    assert all(1 < rate < 2 for rate in get_learning_rates(runs))
    assert {run.values["model.epochs"] for run in runs} <= set(range(2, 10))
