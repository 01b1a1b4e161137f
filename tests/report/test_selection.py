"""Model selection among configurations, and the summary that reports it."""

import numpy as np
import pandas as pd
import pytest

from ray_fair.core.objectives import LINK_METRICS, NODE_METRICS
from ray_fair.report.analysis.selection import (
    find_pareto_front,
    group_by_split,
    group_comparable_runs,
    select_configuration,
)
from ray_fair.report.render.terminal import format_summary


def make_row(eps, accuracy, gap, seed=1, **overrides):
    scores = {"accuracy": accuracy, "delta_sp": gap, "delta_eo": gap, "delta_eo_pos": gap}
    return {
        **{
            "dataset": "synthetic",
            "protocol": "strict",
            "model": "m",
            "model.eps": eps,
            "attack": "none",
        },
        **{"seed": seed, "status": "finished", "collapsed": False, "profile": None},
        **{f"{split}_{name}": value for split in ("val", "test") for name, value in scores.items()},
        **{"split": seed, "configuration": f"{eps}{overrides.get('attack')}", "replaced": False},
        **{"notes": None, "error": None, "co2e_grams": 1.0, **overrides},
    }


def select_eps(*rows):
    return [
        select_configuration(split_runs, NODE_METRICS)["model.eps"].unique().tolist()
        for candidates in group_comparable_runs(pd.DataFrame(rows))
        for split_runs in group_by_split(candidates, NODE_METRICS)
    ]


def test_selects_lowest_gap_within_accuracy_tolerance():
    assert select_eps(make_row(1, 0.90, 0.2), make_row(2, 0.88, 0.1), make_row(3, 0.87, 0.0)) == [
        [2]
    ]


def test_dominated_pruned_trial_is_not_selected():
    complete_runs = [make_row(1, 0.9, 0.05), make_row(1, 0.9, 0.35, seed=2, split=1)]
    assert select_eps(*complete_runs, make_row(2, 0.9, 0.1)) == [[1]]
    # A configuration with fewer seeds is selected if it is not dominated.
    assert select_eps(*complete_runs, make_row(2, 0.9, 0.01)) == [[2]]


def test_collapsed_failed_and_undefined_runs_are_not_selected():
    invalid_runs = [
        make_row(2, 0.9, 0, collapsed=True),
        make_row(3, 0.9, 0, notes="degenerate: no epoch is eligible"),
        make_row(4, np.nan, np.nan, status="failed", error="diverged"),
        make_row(5, 0.9, np.nan),
    ]
    assert select_eps(make_row(1, 0.9, 0.2), *invalid_runs) == [[1]]
    assert select_eps(*invalid_runs) == [[]]
    front = find_pareto_front(
        pd.DataFrame([make_row(1, 0.9, 0.2), *invalid_runs]), NODE_METRICS.objectives
    )
    assert front["model.eps"].tolist() == [1]


def test_selection_is_per_split_and_attack():
    gaps = {(1, 1): 0.1, (2, 1): 0.2, (1, 2): 0.5, (2, 2): 0.1}
    assert select_eps(*(make_row(eps, 0.9, gap, seed) for (eps, seed), gap in gaps.items())) == [
        [1],
        [2],
    ]
    assert select_eps(
        *(make_row(eps, 0.9, gap, seed, split=7) for (eps, seed), gap in gaps.items())
    ) == [[2]]
    assert select_eps(make_row(1, 0.9, 0.1), make_row(2, 0.9, 0.3, attack="nifa")) == [[1], [2]]


def test_paper_link_protocol_pools_all_seeds():
    rows = pd.DataFrame([make_row(1, 0.9, 0.1, seed, protocol="paper") for seed in (1, 2)])
    assert [len(split_runs) for split_runs in group_by_split(rows, LINK_METRICS)] == [2]


def test_selection_ignores_test_metrics_and_front_matches_reference():
    rng = np.random.default_rng(0)
    for _ in range(25):
        points = rng.integers(0, 6, (12, 2)) / 100
        runs = pd.DataFrame([make_row(i, 0.8 + a, gap) for i, (a, gap) in enumerate(points)])
        validation_runs = runs.drop(columns=runs.filter(like="test_").columns)
        assert select_configuration(validation_runs, NODE_METRICS).index.equals(
            select_configuration(runs, NODE_METRICS).index
        )
        expected = [
            index
            for index, (a, gap) in enumerate(points)
            if not any(b >= a and other <= gap and (b, other) != (a, gap) for b, other in points)
        ]
        assert (
            find_pareto_front(validation_runs, NODE_METRICS.objectives)["model.eps"].tolist()
            == expected
        )


def test_cell_reports_its_seed_count():
    rows = [make_row(1, 0.9, 0.1 * (seed % 2), seed) for seed in range(1, 11)]
    rows[5]["test_delta_eo_pos"] = np.nan
    rows[0]["collapsed"] = True
    table = format_summary(pd.DataFrame(rows))
    assert "5.00 ± 5.00" in table
    assert "5.56 ± 4.97 (9 of 10 seeds)" in table
    assert "1 collapsed" in table


def test_summary_separates_and_labels_protocols():
    rows = [make_row(1, 0.9, 0.1), make_row(1, 0.5, 0.1, protocol="paper", configuration="other")]
    lines = format_summary(pd.DataFrame(rows)).splitlines()
    assert [line.split()[:3] for line in lines[3:5]] == [
        ["strict", "1", "90.00"],
        ["paper", "1", "50.00"],
    ]
    assert "protocol=paper" in format_summary(pd.DataFrame(rows[1:]))


@pytest.mark.parametrize(("gain", "expected"), [(0.06, 1), (0.22, 1), (0.225, 2)])
def test_selection_requires_min_relative_gain(gain, expected):
    rows = [make_row(1, 0.91, 0.05, val_gain=0.3), make_row(2, 0.9, 0.001, val_gain=gain)]
    assert select_eps(*rows) == [[expected]]
    assert len(find_pareto_front(pd.DataFrame(rows), NODE_METRICS.objectives)) == expected


def test_unqualified_configuration_does_not_set_the_accuracy_bound():
    rows = [make_row(1, 0.8, 0.05, val_gain=0.6), make_row(2, 0.9, 0.001, val_gain=0.1)]
    assert select_eps(*rows) == [[1]]


def test_outdated_runs_are_never_selected():
    outdated = make_row(3, 0.99, 0, replaced=True)
    assert select_eps(make_row(1, 0.9, 0.2), make_row(2, 0.9, 0.1), outdated) == [[2]]


@pytest.mark.parametrize("collapsed_seeds", [[2], [1, 2]])
def test_summary_reports_splits_without_selection(collapsed_seeds):
    rows = [
        make_row(eps, 0.9, 0.1, seed, collapsed=seed in collapsed_seeds)
        for eps in (1, 2)
        for seed in (1, 2)
    ]
    choices, _, means = format_summary(pd.DataFrame(rows)).partition("Mean test scores")
    assert choices.count("no winner") == len(collapsed_seeds)
    assert "no better than a constant predictor" in choices
    assert ("no winner on 1 of 2 splits" in means) == (collapsed_seeds == [2])


def test_summary_distinguishes_dataset_files_with_equal_names():
    labels = ["2019/graph.yaml", "2020/graph.yaml"]
    rows = [make_row(1, 0.9, 0.1, dataset=f"/data/{name}", configuration=name) for name in labels]
    lines = format_summary(pd.DataFrame(rows)).splitlines()
    assert [line.split()[0] for line in lines[3:5]] == labels
