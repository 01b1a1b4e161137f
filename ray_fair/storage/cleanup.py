"""List the entries of a store, and delete stages together with their dependents."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.storage.store import Store

UNFINISHED, RUN = "unfinished", "run"
_MIN_KEY_PREFIX_LENGTH = 4


@dataclass(frozen=True)
class StoreEntry:
    """The files of one stage or run."""

    directory: str
    key: str
    name: str
    """The stage's name, RUN, or UNFINISHED for a checkpoint or a corrupted stage."""
    parents: Collection[str]
    file_sizes: Counter[str]
    """Bytes by file name."""


def list_entries(store: Store) -> list[StoreEntry]:
    """Return an entry for each stage and run in `store`."""
    entries = []
    for directory, read_result in (
        ("stages", store.read_stage_result),
        ("runs", store.read_run_result),
    ):
        files: dict[str, Counter[str]] = defaultdict(Counter)
        for name, size in store.files.list_file_sizes(directory).items():
            # Other files in these directories are not part of the store.
            if match := re.match(r"([0-9a-f]{32})\.(\w+\.)?(json|npz)", name):
                files[match[1]][name] = size
        for key, sizes in files.items():
            result = read_result(key)
            name = RUN if directory == "runs" else result.name if result else UNFINISHED
            entries.append(
                StoreEntry(directory, key, name, result.parents if result else (), sizes)
            )
    return entries


def select_with_dependents(entries: Collection[StoreEntry], target: str) -> list[StoreEntry]:
    """Return the entries whose name or key prefix is `target`, and all their descendants.

    Raises:
        InputError: If `target` matches no entry, or is a prefix of several keys.
    """
    pending = [entry for entry in entries if entry.name == target]
    if not pending and len(target) >= _MIN_KEY_PREFIX_LENGTH:
        pending = [e for e in entries if e.directory == "stages" and e.key.startswith(target)]
        if len(pending) > 1:
            raise InputError(f"{len(pending)} keys start with {target}. Use a longer prefix.")
    if not pending:
        hint = suggest_name(target, {entry.name for entry in entries}) or "The store is empty."
        raise InputError(f"No stage has the name or key {target}. {hint}")
    children = defaultdict(list)
    for entry in entries:
        for parent in entry.parents:
            children[parent].append(entry)
    selected: dict[str, StoreEntry] = {}
    while pending:
        entry = pending.pop()
        selected[entry.key] = entry
        pending += children.pop(entry.key, [])
    return list(selected.values())


def delete_entries(store: Store, entries: Collection[StoreEntry]) -> None:
    for entry in entries:
        for name in entry.file_sizes:
            store.files.remove_file(f"{entry.directory}/{name}")
