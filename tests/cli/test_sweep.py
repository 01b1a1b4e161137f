"""End-to-end tests of the `sweep` command, with real training and MLflow."""

import io
import json
import shlex
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest

import ray_fair
from ray_fair.tracking.client import Tracker
from tests.conftest import find_free_port, start_process, start_ray_head, wait_until

SHORT_NIFA = {"attack.rounds?": 1, "attack.steps?": 3, "attack.uncertainty_steps?": 3}


def select_scores(frame):
    return frame.filter(regex="^(val|test)_")


def write_graph(directory, groups=("Theory (ML)", "Theory [ML]", "age>=40")):
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True)
    label = rng.integers(0, 2, 150)
    table = {"label": label, "group": rng.choice(groups, 150), "x": label + rng.normal(size=150)}
    pd.DataFrame(table).to_csv(directory / "nodes.csv", index=False)
    np.savetxt(directory / "edges.csv", rng.integers(0, 150, (200, 2)), "%d", ",")
    description = "{nodes: nodes.csv, edges: edges.csv, label: label, sensitive: group}"
    (directory / "small.yaml").write_text(description)


@pytest.mark.ray
def test_submitted_job_records_each_run_once(paths, write_space):
    keys = {"model": "fairvgnn", "model.eps": [0.01, 1], "attack": ["none", "nifa"], **SHORT_NIFA}
    port = find_free_port()
    submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{port}", "--"]
    sweep = ["python", "-m", "ray_fair.sweep", write_space(keys, seeds="1-2")]
    with start_ray_head("--num-cpus=2", "--num-gpus=0", f"--dashboard-port={port}"):
        first, second = (
            subprocess.run([*submit, *sweep], capture_output=True, text=True, check=True).stdout
            for _ in range(2)
        )
    assert "Trained 8 of 8 runs" in first
    assert "What validation chose" in first
    assert "Nothing to do" in second
    runs = ray_fair.load_results("study")
    assert (len(runs), runs["configuration"].nunique()) == (8, 4)
    assert set(runs["status"]) == {"finished"}


def test_recorded_command_reproduces_packed_run(local_sweep, cli, paths, write_space, tmp_path):
    space = write_space({"model": "fairvgnn", "attack": "nifa", **SHORT_NIFA}, seeds="3-5")
    assert "runs: 3 (0 done, 3 to train)" in cli("sweep", space, "--dry-run").out
    assert cli("sweep", space).status == 0
    assert "nifa stages: 3 (0 to compute)" in cli("sweep", space, "--dry-run").out

    table = cli("results", "study", "--format", "csv").out
    runs = pd.read_csv(io.StringIO(table)).set_index("seed")
    record = Tracker(paths).read_record(runs.loc[4, "run_id"])
    assert {"ray_fair.data_checksum", "ray_fair.environment.torch"} <= set(record.tags)
    _, *command = shlex.split(record.tags["ray_fair.command"])
    single_metrics = json.loads(cli(*command, "--store", tmp_path / "empty").out)
    sweep_result = select_scores(runs).loc[4].dropna().to_dict()
    assert {name: single_metrics[name] for name in sweep_result} == pytest.approx(
        sweep_result, abs=1e-6
    )
    assert not select_scores(runs).loc[4].equals(select_scores(runs).loc[5])


@pytest.mark.ray
def test_relative_paths_and_special_group_names_work_on_private_ray(cli, tmp_path):
    write_graph(tmp_path / "graphs")
    (tmp_path / "custom.yaml").write_text("space: {dataset: graphs/small.yaml, model: gcn}")
    shared_options = [
        "--set",
        "model.epochs=30",
        "--set",
        "model.lr=4e-3",
        "--store",
        "out/first try",
    ]

    def run_command(*arguments):
        process = subprocess.run(
            ["ray-fair", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process

    sweep_result = run_command("sweep", "custom.yaml", *shared_options)
    assert len(sweep_result.stderr.splitlines()) <= 6, "Ray or MLflow logged extra lines"
    run_options = [
        "--set",
        "dataset=graphs/small.yaml",
        "--set",
        "model=gcn",
        "--set",
        "model.lr=0.004",
    ]
    metrics = json.loads(run_command("run", *shared_options, *run_options).stdout)
    assert metrics["test_delta_sp"] == ray_fair.load_results("custom")["test_delta_sp"].item()
    assert len(list((tmp_path / "out/first try/runs").iterdir())) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"graphs", "home", "custom.yaml", "out"}
    description = cli("data", tmp_path / "graphs/small.yaml").out
    (row,) = ray_fair.load_results("custom").to_dict("records")
    rates = []
    for name in ("Theory (ML)", "Theory [ML]", "age>=40"):
        assert name in description
        assert row[f"test_accuracy[{name}]"] == metrics[f"test_accuracy[{name}]"]
        rates.append(row[f"test_positive_rate[{name}]"])
    assert np.ptp(rates) == pytest.approx(row["test_delta_sp"])


def test_interrupted_search_matches_uninterrupted_search(
    cluster, local_sweep, cli, paths, write_space
):
    keys = {"model.lr": {"low": 1e-3, "high": 0.1, "log": True}, "resources.pack": 1}
    command = [
        "sweep",
        write_space({**keys, "model.epochs": 150}),
        "--search=optuna",
        "--trials=14",
    ]

    def get_result_times():
        return {path: path.stat().st_mtime_ns for path in paths.home.glob("store/runs/*.json")}

    with start_process(["ray-fair", *command]) as process:
        wait_until(lambda: len(get_result_times()) >= 5)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    before = get_result_times()
    assert len(before) < 14
    resumed = cli(*command)
    assert (resumed.status, "Pareto front" in resumed.out) == (0, True)
    assert before.items() <= get_result_times().items()
    assert "Nothing to do: all 14 runs" in cli(*command).err
    runs = ray_fair.load_results("study")
    assert runs["status"].tolist() == ["finished"] * 14

    assert cli(*command, "--home", paths.home / "uninterrupted").status == 0
    uninterrupted = ray_fair.load_results("study", home=paths.home / "uninterrupted")
    pd.testing.assert_frame_equal(
        select_scores(runs), select_scores(uninterrupted), check_exact=True
    )


def test_diverged_trial_is_reported_and_never_selected(local_sweep, cli, write_space):
    search = ["--search=optuna", "--trials=5"]
    one_failed = cli("sweep", write_space({"model.lr": [1e30, 0.02, 0.03, 0.04, 0.05]}), *search)
    assert (one_failed.status, "1 of 5 runs failed" in one_failed.out) == (1, True)
    assert "1e+30" not in one_failed.out.partition("Pareto front")[2].partition("runs failed")[0]
    all_failed = cli("sweep", write_space({"model.lr": [n * 1e30 for n in range(1, 6)]}), *search)
    assert (all_failed.status, "no trial was usable" in all_failed.out) == (1, True)
