"""The `cache` command."""

from argparse import Namespace
from collections import Counter
from collections.abc import Collection

from rich.filesize import decimal

from ray_fair.cli.parser import resolve_paths
from ray_fair.core.errors import InputError
from ray_fair.storage.cleanup import (
    StoreEntry,
    delete_entries,
    list_entries,
    select_with_dependents,
)
from ray_fair.storage.store import Store


def manage_cache(arguments: Namespace) -> None:
    """Print the store's entries, or drop a stage with its dependents."""
    store = Store(resolve_paths(arguments).store)
    entries = list_entries(store)
    if arguments.action == "drop":
        if not arguments.stage:
            raise InputError(
                "Say which stage to drop, by name or key. `ray-fair cache` lists them."
            )
        selected = select_with_dependents(entries, arguments.stage)
        if not arguments.dry_run:
            delete_entries(store, selected)
        print(_format_totals("Would drop" if arguments.dry_run else "Dropped", selected))
    elif arguments.stage:
        for entry in select_with_dependents(entries, arguments.stage):
            if entry.name == arguments.stage or entry.key.startswith(arguments.stage):
                print(f"{entry.key} {entry.name:<14} {decimal(entry.file_sizes.total()):>10}")
    else:
        print(_format_totals(f"{store.location} contains", entries))


def _format_totals(title: str, entries: Collection[StoreEntry]) -> str:
    count_by_stage, bytes_by_stage = Counter(entry.name for entry in entries), Counter[str]()
    for entry in entries:
        bytes_by_stage[entry.name] += entry.file_sizes.total()
    lines = [
        f"  {count_by_stage[name]:>6} × {name:<14} {decimal(byte_count):>10}"
        for name, byte_count in bytes_by_stage.most_common()
    ]
    return "\n".join([f"{title} {decimal(bytes_by_stage.total())}", *lines])
