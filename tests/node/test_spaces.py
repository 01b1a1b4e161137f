"""The shipped spaces of node runs, planned from published statistics without downloads."""

from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from ray_fair.core.stages import list_ancestors
from ray_fair.data.sources import locate_dataset
from ray_fair.spaces.packs import form_packs
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space, load_space

NIFA_SPACES = [
    "nifa_main",
    "nifa_baselines",
    "nifa_ablation",
    "nifa_settings",
    "nifa_defenses",
    "depth_sweep",
    "nifa_sensitivity",
]
DEFENDED_MODELS = ["gcn", "graphsage", "appnp", "sgc"]
MAIN_MODELS = [*DEFENDED_MODELS, "gat", "fairgnn", "fairvgnn", "fairsin"]
ATTACKS = ["fagnn", "fate", "gfair", "nifa"]
ENCODERS = ["shallow", "vanilla", "simteg", "glem", "fairtag"]


@cache
def prepare_dataset(dataset):
    source = locate_dataset(
        dataset.name,
        dataset.params,
        dataset.protocol,
        data_directory=None,
        download_directory=Path("unused"),
        text=dataset.text,
    )
    stats = source.expected_stats if source.missing_files else source.read_checked().stats
    return repr((dataset.name, stats)), stats


@cache
def plan_runs(space, profile=None):
    overrides = {"encoder.lm?": "tiny"} if space.startswith("fairtag") else {}
    return plan_grid(load_space(space, profile, overrides, {"seeds": 1}), prepare_dataset)


def get_value_combinations(space, *keys):
    return {tuple(run.values.get(key) for key in keys) for run in plan_runs(space)}


@pytest.mark.parametrize(
    ("space", "models", "attacks", "settings", "defenses"),
    [
        ("nifa_main", MAIN_MODELS, ["nifa"], ["poisoning"], ["none"]),
        ("nifa_baselines", ["gcn"], ATTACKS, ["poisoning"], ["none"]),
        ("nifa_ablation", ["gcn"], ["nifa", "nifa_u", "nifa_h", "nifa_i"], ["poisoning"], ["none"]),
        (
            "nifa_settings",
            MAIN_MODELS,
            ["nifa"],
            ["poisoning", "evasion", "true_poisoning"],
            ["none"],
        ),
        (
            "nifa_defenses",
            DEFENDED_MODELS,
            ["nifa"],
            ["poisoning"],
            ["none", "masking", "antidote"],
        ),
        ("nifa_defenses", DEFENDED_MODELS, ["nifa"], ["evasion"], ["none", "antidote"]),
        ("nifa_defenses", ["gcn"], ATTACKS, ["poisoning"], ["none", "masking", "antidote", "both"]),
    ],
)
def test_space_covers_published_cells_and_clean_baselines(
    space, models, attacks, settings, defenses
):
    datasets = ["pokec_z", "pokec_n", "dblp"]
    expected = {*product(datasets, models, attacks, settings, defenses)}
    expected |= {*product(datasets, models, ["none"], ["poisoning"], ["none"])}
    assert expected <= get_value_combinations(
        space, "dataset", "model", "attack", "setting", "defense"
    )


def test_depth_and_transfer_spaces_have_the_expected_axes():
    base_layer_counts = {"gcn": 2, "graphsage": 2, "appnp": 1, "sgc": 1, "fairgnn": 2}
    depths = {
        (model, base_layer_counts[model] + extra_layer_count)
        for model in base_layer_counts
        for extra_layer_count in range(0, 13, 2)
    }
    assert get_value_combinations("depth_sweep", "model", "model.layers") == depths
    fair = product(["fairvgnn", "fairsin", "fairgat"], ["shallow"])
    assert get_value_combinations("fairtag_transfer", "model", "encoder") == {
        *product(["mlp"], ENCODERS),
        *fair,
    }
    attacked = {*product(ENCODERS, ["none", "nifa"])}
    assert get_value_combinations("fairtag_under_attack", "encoder", "attack") == attacked


@pytest.mark.parametrize("profile", [None, "quick", "cpu"])
@pytest.mark.parametrize("space", NIFA_SPACES[1:])
def test_run_shared_by_spaces_has_one_key(space, profile):
    main, other = (
        {(run.key, run.training.key): run.values for run in plan_runs(name, profile)}
        for name in ("nifa_main", space)
    )
    models = {values["model"] for values in other.values()}
    shared = {key for key, values in main.items() if values["model"] in models}
    assert shared
    assert shared <= other.keys()


def test_fairvgnn_grid_contains_the_main_runs():
    main = {run.training.key for run in plan_runs("nifa_main") if run.values["model"] == "fairvgnn"}
    assert len(main & {run.training.key for run in plan_runs("fairvgnn_grid")}) == 6


@pytest.mark.parametrize("profile", [None, "quick", "cpu"])
def test_both_transfer_spaces_read_the_same_embeddings(profile):
    first, second = (
        {run.training.parents["data"].key for run in plan_runs(space, profile)}
        for space in ("fairtag_transfer", "fairtag_under_attack")
    )
    assert first == second


def test_settings_share_trainings_and_sensitivities_share_uncertainty():
    packs = form_packs([run.training for run in plan_runs("nifa_settings", "cpu")], 1)
    assert [len(pack) for pack in packs] == [2] * 2 * len(MAIN_MODELS)
    stages = list_ancestors(run.training for run in plan_runs("nifa_sensitivity", "cpu"))
    # The attacks share one uncertainty stage, and the defense has another.
    assert Counter(stage.name for stage in stages)["uncertainty"] == 2


def test_encoder_key_is_recorded_only_when_set():
    (reference,), (shallow,) = (
        plan_grid(
            create_single_run_space({"dataset": "pokec_n", "model": "mlp", **overrides}, 1),
            prepare_dataset,
        )
        for overrides in ({}, {"encoder": "shallow"})
    )
    assert shallow.values.keys() - reference.values.keys() == {"encoder"}
    assert shallow.training.key == reference.training.key
