"""The benchmarks run, on tiny inputs, and their measurements are consistent."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import ray_fair
from benchmarks import (
    commands,
    comparisons,
    encoders,
    fine_tuning,
    gfair_pool,
    growth,
    link_memory,
    many_runs,
    methods,
    node_memory,
    rates,
    report,
    scheduling,
    search,
    without_ray,
)
from benchmarks.cases import list_workloads
from benchmarks.graphs import GENERATED_SHAPES, load_graph
from benchmarks.sweep_timing import SweepTimer, create_runner, get_peak_memory
from ray_fair.core.results import Result
from ray_fair.data.sources import load_dataset
from ray_fair.engine.worker import Worker
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.node.attacks.catalog import ATTACKS
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.tracking.client import Tracker
from tests.conftest import ROOT
from tests.report import factories

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TINY_ARGUMENTS = [
    "--device=cpu",
    "--datasets=tiny",
    "--link-datasets=tiny",
    "--seeds=2",
    "--minutes=0.001",
]


def parse_table(text):
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("|")
    )
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def parse_number(cell):
    return float(cell.strip("≥ ×%"))


def test_methods_table_compares_every_method_with_plain_pyg(capsys, monkeypatch):
    # A full garbage collection after each row would take as long as the rows themselves.
    monkeypatch.setattr(methods.gc, "collect", lambda: None)
    assert methods.main(TINY_ARGUMENTS) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output
    table = parse_table(output)
    decoders = [f"{name}_decoder" for name in DECODERS if name != "head"]
    assert table.keys() == {*VICTIMS, "gcn_10_layers", *decoders, *ATTACKS} - {"none"}
    for row in table.values():
        plain_seconds, ray_fair_seconds = (
            parse_number(row[f"{side}, s per run"]) for side in ("plain PyG", "ray_fair")
        )
        assert min(plain_seconds, ray_fair_seconds) > 0
        assert parse_number(row["speed-up"]) == pytest.approx(
            plain_seconds / ray_fair_seconds, rel=0.02
        )
        assert 0 < parse_number(row["steps measured"]) <= 100
    fairvgnn = table["fairvgnn"]
    assert (fairvgnn["epochs"], fairvgnn["runs per pack"]) == ("500", "2")
    expected = 1000 * parse_number(fairvgnn["ray_fair, s per run"]) / 500
    assert parse_number(fairvgnn["ms per run and epoch"]) == pytest.approx(expected, rel=0.02)


def test_failed_row_is_reported_and_does_not_shorten_next_row(capsys, monkeypatch):
    monkeypatch.setitem(methods.CASES, "gcn", {"model": "gcn", "model.lr": 1e39})
    assert methods.main([*TINY_ARGUMENTS, "--minutes=inf", "--methods", "gcn", "sgc"]) == 1
    table = parse_table(capsys.readouterr().out)
    assert table["gcn"]["plain PyG, s per run"].startswith("failed: RuntimeError")
    assert table["sgc"]["steps measured"] == "100%"
    assert 200 < int(table["sgc"]["epochs"]) <= 500


def test_extrapolation_recovers_a_linear_cost(monkeypatch):
    def time_pack(timer, pack):
        params = pack[0].settings["params"]
        return 3 + 0.5 * params.epochs + 0.1 * params.estimator_epochs, []

    monkeypatch.setattr(SweepTimer, "time_pack", time_pack)
    values = {"model": "fairgnn"}
    runner = create_runner(load_graph("tiny"), "tiny", values)
    (workload,) = list_workloads(runner, values)
    timing = SweepTimer(runner, workload, seed_count=4).measure(budget_seconds=40)
    assert timing.seconds_per_run == pytest.approx((3 + 0.5 * 2000 + 0.1 * 800) / 4)
    assert timing.measured_fraction < 0.1


def test_baseline_table_compares_two_checkouts(capsys, monkeypatch):
    """Only the baseline runs in a subprocess. The second checkout reports twice the duration."""
    time_checkout, results = comparisons.time_checkout, []

    def time_first_checkout(directory, request):
        if not results:
            results.append(time_checkout(directory, request))
            return results[0]
        (timing,) = results[0]["timings"]
        slower_timing = timing | {"seconds_per_run": 2 * timing["seconds_per_run"]}
        return results[0] | {"timings": [slower_timing]}

    monkeypatch.setattr(comparisons, "time_checkout", time_first_checkout)
    assert methods.main([*TINY_ARGUMENTS, "--methods=sgc", f"--baseline={ROOT}"]) == 0
    row = parse_table(capsys.readouterr().out)["sgc"]
    baseline_seconds, current_seconds = (
        parse_number(row[f"{side}, s per run"]) for side in ("baseline", "this checkout")
    )
    assert parse_number(row["new / old"]) == pytest.approx(
        current_seconds / baseline_seconds, rel=0.02
    )
    assert row["new / old"] == "2"
    assert 0.1 < parse_number(row["baseline, peak GiB"]) < 3


def test_baseline_must_be_a_checkout(capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        methods.main([f"--baseline={tmp_path}"])
    assert "has no benchmarks/sweep_timing.py" in capsys.readouterr().err


def test_rates_prints_a_row_for_each_stage(capsys, monkeypatch):
    monkeypatch.setattr(rates, "BUDGET_SECONDS", 0.01)
    rates.main(["--datasets=tiny", "--link-datasets=tiny", "--methods=masking"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[1] for row in rows] == ["uncertainty", "masking"]
    assert all(float(row[3]) >= 0 and float(row[4].strip(" |")) > 0 for row in rows)


def test_gfair_searches_increase_the_clean_gap(monkeypatch):
    params_class = gfair_pool.GFairParams
    monkeypatch.setattr(gfair_pool, "FLIP_BUDGET", 3)
    monkeypatch.setattr(gfair_pool, "GFairParams", partial(params_class, steps=20, lr=0.05))
    clean, pool, full = gfair_pool.compute_gaps(load_graph("tiny"), 1)
    assert clean < min(pool, full) <= 1


def test_fine_tuning_times_both_implementations():
    dataset = load_dataset("synthetic_text", text=True, nodes=60)
    runner = create_runner(dataset, "tiny", {"decoder": "gcn"})
    values = {"encoder.lm": "tiny", "encoder.batch_size": 4}
    seconds = fine_tuning.measure_fine_tuning(runner, values, 2, np.zeros(2))
    assert (seconds.step > 0).all()
    assert (seconds.scoring > 0).all()
    assert (seconds.grid > fine_tuning.TRIAL_COUNT * seconds.step).all()


def test_encoder_values_omit_parameters_that_the_encoder_lacks():
    profile = {"encoder.lm": "tiny", "encoder.gamma": 2, "decoder.epochs": 1}
    assert encoders.select_encoder_values("shallow", profile) == {"encoder": "shallow"}
    expected = {"encoder": "fairtag", "encoder.lm": "tiny", "encoder.gamma": 2}
    assert encoders.select_encoder_values("fairtag", profile) == expected


@requires_linux
def test_memory_benchmarks_report_the_peak_of_this_process(monkeypatch, capsys):
    tiny_graph = load_graph("tiny")
    monkeypatch.setattr(link_memory.link_graphs, "load_pokec_n", lambda width: tiny_graph)
    monkeypatch.setattr(growth, "BASE_SHAPE", GENERATED_SHAPES["tiny"])
    step_counts = {"model.epochs": 1, "attack.rounds": 1, "attack.steps": 1, "attack.samples": 2}
    phases = {f"model.{phase}_epochs": 1 for phase in "cdg"}
    monkeypatch.setattr(node_memory, "VALUES", node_memory.VALUES | step_counts | phases)
    start_gib = psutil.Process().memory_info().rss / 2**30

    assert link_memory.measure_peak_gib({"decoder": "gcn"}) > 0.9 * start_gib
    elapsed_seconds, growth_gib = growth.measure_run(growth.CASES["GCN, 10 epochs"], 2)
    assert elapsed_seconds > 0
    assert growth_gib < get_peak_memory() / 2**30
    node_memory.main(["--dataset=tiny"])
    assert float(capsys.readouterr().out.split()[-3]) > 0.9 * start_gib


def test_command_timers_count_the_cpu_time_of_a_child_process(tmp_path):
    script = "import time\nwhile time.process_time() < 0.1: pass\n"
    assert commands.measure_command(script, tmp_path) >= 0.1
    memory_samples, driver_seconds, total_seconds = many_runs.monitor_command(
        [sys.executable, "-c", f"{script}time.sleep(0.5)"]
    )
    assert max(memory_samples) > 0
    assert 0 <= driver_seconds == total_seconds < 0.5


def test_scheduling_workload_has_estimates_within_a_factor_of_two():
    stages, runs = scheduling.plan_workload()
    trainings = [run.training for run in runs]
    assert len({stage.key for stage in [*stages, *trainings]}) == 256 + 2048
    for stage in [*stages, *trainings]:
        assert 0.5 <= stage.cost.seconds / stage.settings["seconds"] <= 2
        assert stage.load_entry().__module__ == "benchmarks.sleep_stages"


def test_best_search_configurations_include_ties_and_exclude_collapsed_runs():
    accuracies = {"low": 0.6, "high": 0.8, "tied": 0.8, "collapsed": 0.9}
    runs = [
        SimpleNamespace(configuration_key=name, training=SimpleNamespace(key=name))
        for name in accuracies
    ]
    results = {
        name: Result(
            name=name, ended=0, collapsed=name == "collapsed", metrics={"val_accuracy": accuracy}
        )
        for name, accuracy in accuracies.items()
    }
    assert search.find_best_configurations(runs, results, "val_accuracy") == {"high", "tied"}


def test_generated_report_records_are_readable(paths):
    tracker, runs = Tracker(paths), factories.make_sweep_rows("nifa_ablation")[:3]
    report.insert_experiments(tracker, paths.home / "mlflow.db", {"generated": runs})
    results = ray_fair.load_results("generated")
    assert sorted(results["test_accuracy"]) == sorted(run["test_accuracy"] for run in runs)


def test_without_ray_plans_only_unfinished_packs(paths, write_space):
    store, sweeps = Store(paths.store, paths.home), [f"{write_space()} --seeds 1-2"]
    (pack,) = without_ray.plan_packs(store, DatasetCache(paths, store), sweeps, None)
    without_ray.compute_pack(Worker(store, "cpu", 1), pack)
    assert len(store.read_finished_runs(training.key for training in pack)) == 2
    assert without_ray.plan_packs(store, DatasetCache(paths, store), sweeps, None) == []
