import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths
from ray_fair.data import sources
from ray_fair.data.sources import load_dataset
from ray_fair.data.tables import reader
from ray_fair.spaces.space import parse_dataset_choice
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from tests.data.factories import NODES, write_dataset

EDITED_NODES = NODES.replace("12,30", "12,99")
read_tables = reader.read_tables


def get_cached_checksum(path):
    paths = Paths.resolve()
    cache = DatasetCache(paths, Store(paths.store))
    return cache.prepare_dataset(parse_dataset_choice({"dataset": str(path)}))[0]


def write_during_reads(monkeypatch, node_path, writes):
    """Write each (before, after) pair of `writes` to `node_path` around one read."""
    pending = list(writes)

    def read_with_writes(*arguments):
        if not pending:
            return read_tables(*arguments)
        before, after = pending.pop(0)
        node_path.write_text(before)
        dataset = read_tables(*arguments)
        node_path.write_text(after)
        return dataset

    monkeypatch.setattr(reader, "read_tables", read_with_writes)


@pytest.mark.parametrize(
    "write",
    [(NODES, EDITED_NODES), (EDITED_NODES, EDITED_NODES), (EDITED_NODES, NODES)],
    ids=["after parsing", "before parsing", "reverted"],
)
def test_table_written_during_read_is_not_cached_under_wrong_hash(tmp_path, monkeypatch, write):
    path = write_dataset(tmp_path)
    write_during_reads(monkeypatch, tmp_path / "nodes.csv", [write])
    assert get_cached_checksum(path) == load_dataset(path).checksum
    for nodes in (NODES, EDITED_NODES):
        write_dataset(tmp_path, nodes)
        assert get_cached_checksum(path) == load_dataset(path).checksum


def test_rejects_table_modified_during_every_read(tmp_path, monkeypatch):
    path = write_dataset(tmp_path)
    writes = [(NODES, NODES + "\n" * newline_count) for newline_count in (1, 2, 3)]
    write_during_reads(monkeypatch, tmp_path / "nodes.csv", writes)
    with pytest.raises(InputError, match="its files changed"):
        get_cached_checksum(path)


def test_cache_is_used_only_by_same_reader_version(tmp_path, monkeypatch):
    def reject_tables(*_):
        raise InputError("rejected by the new reader")

    path = write_dataset(tmp_path)
    checksum = get_cached_checksum(path)
    monkeypatch.setattr(reader, "read_tables", reject_tables)
    assert get_cached_checksum(path) == checksum
    monkeypatch.setattr(sources, "READER_VERSION", sources.READER_VERSION + 1)
    with pytest.raises(InputError, match="rejected by the new reader"):
        get_cached_checksum(path)
