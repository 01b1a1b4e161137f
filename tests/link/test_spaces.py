"""The shipped link-prediction spaces, planned as if every dataset were one synthetic graph."""

from collections import Counter
from functools import cache

import pytest

from ray_fair.core.stages import list_ancestors
from ray_fair.spaces.grid import iterate_points
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space
from tests.link.factories import (
    make_text_graph,
)

# The configuration count without a profile, with `cpu` and with `quick`.
CONFIGURATION_COUNTS = {
    "fairtag_main": (5 * 10, 2 * 10, 10),
    "fairtag_decoders": (5 * 8, 2 * 8, 8),
    "fairtag_ablation": (4 * 4 + 2 * 9, 4 + 9, 5),
    "fairtag_scale": (16, 16, 4),
    "fairtag_backbones": (4 * 5, 5, 5),
}


@cache
def plan_space(name, profile):
    # Other language models would be looked up on the Hub.
    overrides = {} if profile == "quick" else {"encoder.lm?": "tiny"}
    space = load_space(name, profile, overrides, {"seeds": 1, "search": "grid"})
    stats = make_text_graph().stats
    return plan_grid(space, lambda dataset: (dataset.name, stats))


def get_run_keys(name, profile):
    return {run.key for run in plan_space(name, profile)}


def get_stages(name, profile):
    return list_ancestors(run.training for run in plan_space(name, profile))


@pytest.mark.parametrize("name", CONFIGURATION_COUNTS)
def test_space_has_one_configuration_per_table_row(name):
    assert (
        tuple(len(plan_space(name, profile)) for profile in (None, "cpu", "quick"))
        == CONFIGURATION_COUNTS[name]
    )


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [("fairtag_grid", (1, 3, 12, 12)), ("fairtag_search", (4, 12, 48, 192))],
)
def test_space_shares_its_stages(name, expected_counts):
    stage_counts = Counter(stage.name for stage in get_stages(name, None))
    run_count = len({run.training.key for run in plan_space(name, None)})
    assert (
        stage_counts["oracle"],
        stage_counts["reference"],
        stage_counts["anpo"],
        run_count,
    ) == expected_counts


@pytest.mark.parametrize(("profile", "dataset_count"), [(None, 5), ("cpu", 2), ("quick", 1)])
def test_equal_runs_have_one_key_across_spaces(profile, dataset_count):
    main, decoders, ablation, grid = (
        get_run_keys(f"fairtag_{name}", profile)
        for name in ("main", "decoders", "ablation", "grid")
    )
    assert len(main & decoders) == 2 * dataset_count
    assert len(main & decoders & ablation & grid) == 1


def test_quick_profiles_add_two_tuning_stages_to_the_grid():
    tuned = {
        stage.key: stage.name
        for name in CONFIGURATION_COUNTS
        for stage in get_stages(name, "quick")
        if stage.fine_tunes
    }
    for stage in get_stages("fairtag_grid", "quick"):
        tuned.pop(stage.key, None)
    assert sorted(tuned.values()) == ["anpo", "glem"]


@pytest.mark.parametrize(
    ("profile", "lm"),
    [(None, "sentence-transformers/sentence-t5-large"), ("cpu", "google-t5/t5-small")],
)
def test_backbone_space_uses_t5(profile, lm):
    cells = load_space("fairtag_backbones", profile).cells
    assert {point.get("encoder.lm") for cell in cells for point in iterate_points(cell)} == {
        lm,
        None,
    }
