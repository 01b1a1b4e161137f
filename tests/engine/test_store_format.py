"""Store files with a format number newer than the supported one."""

import json

import pytest

import ray_fair
from ray_fair.storage.filesystem import STORE_FORMAT, StoreFiles, StoreFormatError

SETTINGS = {"dataset": "synthetic_social", "dataset.nodes": 100, "model": "mlp", "model.epochs": 2}


@pytest.mark.parametrize("other_fields", [{}, {"checksum": "0", "content": 1}, {"payload": [1]}])
def test_newer_file_is_neither_read_nor_overwritten(other_fields, tmp_path):
    text = json.dumps({"format": STORE_FORMAT + 1, **other_fields})
    (tmp_path / "a.json").write_text(text)
    files = StoreFiles(str(tmp_path))
    with pytest.raises(StoreFormatError, match=r"a\.json .* has format 2.*Upgrade ray_fair"):
        files.read_json("a.json")
    with pytest.raises(StoreFormatError):
        files.write_json("a.json", 1)
    assert (tmp_path / "a.json").read_text() == text


@pytest.mark.parametrize("text", ["", "[2]", "null", '{"format": "x"}', '{"format": 1}'])
def test_corrupt_file_reads_as_absent_and_is_replaced(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    files = StoreFiles(str(tmp_path))
    assert files.read_json("a.json") is None
    files.write_json("a.json", 1)
    assert files.read_json("a.json") == 1


@pytest.mark.parametrize("directory", ["datasets", "stages", "runs", "packs"])
def test_run_rejects_newer_store_without_changing_it(directory, cli, paths):
    ray_fair.run(SETTINGS)
    store_directory = paths.home / "store"
    for path in (store_directory / directory).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": STORE_FORMAT + 1}))
    contents = {path: path.read_bytes() for path in store_directory.rglob("*.*")}
    result = cli("run", *(f"--set={key}={value}" for key, value in SETTINGS.items()))
    assert (result.status, result.out) == (2, "")
    assert "Upgrade ray_fair" in result.err
    assert contents == {path: path.read_bytes() for path in store_directory.rglob("*.*")}
