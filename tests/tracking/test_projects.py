"""Projects with equal file names, and projects that were moved or copied."""

import shutil
from pathlib import Path

import pytest

import ray_fair
from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths
from ray_fair.tracking.distinct import read_distinct_runs
from tests.tracking.factories import make_result, make_run


@pytest.fixture
def record_project(record_runs, tmp_path, monkeypatch):
    """A function that creates the files of a project if absent, and records runs on its dataset."""
    monkeypatch.chdir(tmp_path)

    def record_files(name, checksum, run_names="x", **options):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        for file_name in ("study.yaml", "graph.yaml"):
            (directory / file_name).touch()
        values = {"dataset": str(directory / "graph.yaml")}
        runs = [make_run(n, values=values, data_checksum=checksum) for n in run_names]
        record_runs(*runs, path=directory / "study.yaml", **options)

    return record_files


def read_checksums(space, **options):
    return ray_fair.load_results(space, **options)["data_checksum"].tolist()


def test_spaces_with_equal_names_have_separate_results(paths, record_project, monkeypatch):
    record_project("a", "first")
    assert read_checksums("study") == ["first"]
    record_project("b", "second")
    assert read_checksums("a/study.yaml") == ["first"]
    assert read_checksums("b/study.yaml") == read_checksums("study (b)") == ["second"]
    assert read_distinct_runs(paths, ["b/study.yaml"]).attrs["spaces"] == ["study (b)"]
    assert not read_distinct_runs(paths)["replaced"].any()
    with pytest.raises(InputError, match=r"Several spaces .*a/study.yaml, .*b/study.yaml"):
        read_checksums("study")
    monkeypatch.chdir("b")
    assert read_checksums("study") == ["second"]


def test_copied_space_without_runs_raises_input_error(record_project):
    record_project("a", "first")
    shutil.copytree("a", "b")
    with pytest.raises(InputError, match=r"No runs of .*b/study.yaml"):
        read_checksums("b/study.yaml")


def test_new_project_does_not_reuse_experiment_of_deleted_project(record_project):
    record_project("a", "first")
    shutil.move("a", "b")
    Path("b/study.yaml").write_text("description: Another study")
    record_project("b", "second", "y")
    assert read_checksums("study") == ["second"]
    assert len(ray_fair.load_results("study", replaced=True)) == 1
    assert read_checksums("a/study.yaml") == ["first"]


def test_moved_project_keeps_its_experiment(paths, record_project, tmp_path):
    record_project("a", "first", "xy")
    shutil.move("a", "b")
    assert read_checksums("b/study.yaml") == ["first"] * 2
    record_project("b", "first", "z")
    results = ray_fair.load_results("study")
    assert results["dataset"].tolist() == [str(tmp_path / "b/graph.yaml")] * 3
    record_project("b", "edited", "z")
    assert read_checksums("study") == ["edited"]
    assert set(read_distinct_runs(paths)["spaces"]) == {"study"}


def test_project_copied_with_its_home_keeps_its_experiment(paths, record_project, tmp_path):
    shutil.copytree(paths.home, "a/home")
    record_project("a", "first", destination=Paths.resolve("a/home"))
    shutil.copytree("a", "b")
    record_project("b", "first", "y", destination=Paths.resolve("b/home"))
    results = ray_fair.load_results("b/study.yaml", home="b/home")
    assert results["dataset"].tolist() == [str(tmp_path / "b/graph.yaml")] * 2


def test_resubmitted_job_keeps_its_experiment(record_project):
    record_project("_ray_pkg_1", "first", "xy")
    record_project("_ray_pkg_2", "edited", "x")
    assert read_checksums("study") == ["edited"]
    assert len(ray_fair.load_results("study", replaced=True)) == 3
    Path("local").mkdir()
    assert read_checksums(shutil.copy("_ray_pkg_2/study.yaml", "local")) == ["edited"]


def test_moved_dataset_file_keeps_its_runs(record_runs, tmp_path):
    new_path = tmp_path / "graph.yaml"
    new_path.touch()
    record_runs(make_run("x", values={"dataset": str(tmp_path / "old/graph.yaml")}))
    record_runs(make_run("y", values={"dataset": str(new_path)}))
    assert ray_fair.load_results("study")["dataset"].tolist() == [str(new_path)] * 2


def test_methods_with_equal_file_names_have_separate_results(record_runs):
    locations = ["/a/model.py:Net", "/b/model.py:Net"]
    for index, location in enumerate(locations):
        fields = {"locations": {"model": location}, "choice_versions": {"model": str(index)}}
        record_runs((make_run(values={"model": "model.py:Net"}, **fields), make_result(index)))
        results = ray_fair.load_results("study")
        assert results["model"].tolist() == (locations if index else ["model.py:Net"])
    assert results["val_accuracy"].tolist() == [0, 1]


def test_supports_moving_home_to_path_with_special_characters(paths, record_runs, tmp_path):
    record_runs(make_run())
    new_home = shutil.move(paths.home, tmp_path / "100% sure? é #1 @ 😀")
    record_runs(make_run("b"), destination=Paths.resolve(new_home))
    assert len(ray_fair.load_results("study", home=new_home)) == 2
