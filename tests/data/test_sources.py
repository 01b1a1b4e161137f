import hashlib
import logging
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.registry import Params
from ray_fair.data import download, published
from ray_fair.data.catalog import DATASETS, SyntheticSocialParams
from ray_fair.data.published import PUBLISHED_DATASETS, RemoteFile
from ray_fair.data.sources import load_dataset, locate_dataset
from tests.data.factories import EDGES, NODES, write_dataset

NBA_NODES = b"user_id,SALARY,AGE,country\n5,1,20,0\n6,0,30,1\n7,-1,40,1\n"
NBA_EDGES = b"5\t6\n6\t7\n"


def make_source(dataset, directory, protocol="strict", params=None, **options):
    return locate_dataset(
        str(dataset),
        params or Params(),
        protocol,
        data_directory=directory / "data",
        download_directory=directory / "downloads",
        **options,
    )


@pytest.fixture
def served_directory(file_server, tmp_path, monkeypatch):
    """The directory from which a three-node stub of `nba` is served."""
    directory = file_server[0] / tmp_path.name
    directory.mkdir()
    (directory / "nba.csv").write_bytes(NBA_NODES)
    (directory / "nba_relationship.txt").write_bytes(NBA_EDGES)
    files = (
        RemoteFile(f"{directory.name}/nba.csv", hashlib.sha256(NBA_NODES).hexdigest()),
        RemoteFile(f"{directory.name}/nba_relationship.txt", hashlib.sha256(NBA_EDGES).hexdigest()),
    )
    counts = {"node_count": 3, "edge_count": 2, "feature_count": 1, "labelled_count": 2}
    monkeypatch.setitem(
        PUBLISHED_DATASETS,
        "nba",
        replace(PUBLISHED_DATASETS["nba"], files=files, group_sizes=(1, 2), **counts),
    )
    return directory


def test_downloads_only_missing_files_to_download_directory(served_directory, tmp_path, caplog):
    (tmp_path / "data/nba").mkdir(parents=True)
    shutil.move(served_directory / "nba.csv", tmp_path / "data/nba")
    source = make_source("nba", tmp_path)
    assert source.missing_files == ("nba_relationship.txt",)
    with caplog.at_level(logging.INFO, "ray_fair"):
        source.download_missing_files()
    assert "Downloading" in caplog.text
    assert source.missing_files == ()
    assert [path.name for path in (tmp_path / "downloads/nba").iterdir()] == [
        "nba_relationship.txt"
    ]
    assert source.read_checked().edges.tolist() == [[0, 1], [1, 2]]


def test_load_dataset_downloads_to_home(served_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_FAIR_DATA", raising=False)
    assert load_dataset("nba").labels.tolist() == [1, 0, -1]
    assert (tmp_path / "home/downloads/nba/nba.csv").read_bytes() == NBA_NODES


@pytest.mark.parametrize("name", ["nba.csv", "nba_relationship.txt"])
@pytest.mark.parametrize("fault", ["SHA256", "404"])
def test_failed_download_leaves_no_file_and_prints_url(served_directory, tmp_path, name, fault):
    if fault == "404":
        (served_directory / name).unlink()
    else:
        (served_directory / name).write_bytes(b"other")
    with pytest.raises(InputError, match=fault) as caught:
        make_source("nba", tmp_path).download_missing_files()
    assert f"{published.HOST}/{served_directory.name}/{name}" in str(caught.value)
    assert str(tmp_path / "data/nba") in str(caught.value)
    assert {path.name for path in (tmp_path / "downloads/nba").iterdir()} <= {"nba.csv"} - {name}


def test_download_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        monkeypatch.setattr(
            published, "HOST", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        )
        with pytest.raises(InputError, match="timed out"):
            make_source("german", tmp_path).download_missing_files()


def test_rejects_local_files_with_wrong_counts(served_directory, tmp_path):
    shutil.copytree(served_directory, tmp_path / "data/nba")
    (tmp_path / "data/nba/nba_relationship.txt").write_text("5\t6\n")
    with pytest.raises(InputError, match="edges: 1, not 2"):
        make_source("nba", tmp_path).read_checked()


@pytest.mark.parametrize("name", PUBLISHED_DATASETS)
def test_rejects_missing_or_corrupt_files(tmp_path, name):
    source = make_source(name, tmp_path, params=DATASETS[name].params())
    with pytest.raises(InputError, match=source.missing_files[0]):
        source.read_checked()
    (tmp_path / "data" / name).mkdir(parents=True)
    for file in source.missing_files:
        (tmp_path / "data" / name / file).write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=f"not the published {name}"):
        source.read_checked()


def test_expected_stats_depend_on_options(tmp_path):
    assert make_source("bail", tmp_path).expected_stats.features == 17
    assert make_source("bail", tmp_path, "paper").expected_stats.features == 18
    assert not make_source("pokec_z", tmp_path).expected_stats.has_text
    assert make_source("pokec_z", tmp_path, text=True).expected_stats.has_text
    areas = DATASETS["dblp"].params(task="areas")
    assert make_source("dblp", tmp_path, params=areas).expected_stats.classes == 4


def test_fingerprint_depends_on_content_and_schema_only(tmp_path):
    def get_fingerprint(directory, *tables, **keys):
        return make_source(
            write_dataset(tmp_path / directory, *tables, **keys), tmp_path
        ).fingerprint

    assert get_fingerprint("a") == get_fingerprint("b")
    modified_tables = [(NODES + "\n", EDGES), (NODES, EDGES + "9,12\n")]
    modified_fingerprints = [get_fingerprint("a", *tables) for tables in modified_tables] + [
        get_fingerprint("a", scale="none")
    ]
    assert len({get_fingerprint("a"), *modified_fingerprints}) == 4


def test_fingerprint_depends_on_relevant_options(tmp_path):
    for name in ("bail", "pokec_z", "german"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for file in PUBLISHED_DATASETS[name].files:
            (tmp_path / "data" / name / file.name).touch()

    def changes_fingerprint(name, **options):
        return (
            make_source(name, tmp_path).fingerprint
            != make_source(name, tmp_path, **options).fingerprint
        )

    assert changes_fingerprint("bail", protocol="paper")
    assert changes_fingerprint("pokec_z", text=True)
    assert not changes_fingerprint("german", protocol="paper", text=True)
    sources = (
        make_source("synthetic_social", tmp_path, params=SyntheticSocialParams(seed=seed))
        for seed in (0, 1)
    )
    assert len({source.fingerprint for source in sources}) == 2


def test_suggests_dataset_and_parameter_names():
    with pytest.raises(InputError, match="Did you mean pokec_z"):
        load_dataset("pokec-z")
    with pytest.raises(InputError, match=r"Did you mean dataset\.nodes"):
        load_dataset("synthetic_text", node=50)


def test_sources_module_imports_no_table_library():
    libraries = "{'pandas', 'pyarrow', 'scipy', 'torch', 'pooch'}"
    code = f"import sys, ray_fair.data.sources; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
