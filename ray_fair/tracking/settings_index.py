"""Find records with the same settings, although a method has gained or lost parameters.

Two records have the same settings if they agree on every key that both have, and each key that
only one has is at its default there. Data and versions are ignored.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ray_fair.tracking.records import DEFAULTS, SLOT, MlflowRecord

type _Keys = frozenset[str]


class _Entry(NamedTuple):
    values: Mapping[str, Any]
    default_keys: _Keys | None
    """None if the record predates the tag `DEFAULTS`."""
    slot: str


class SettingsIndex:
    def __init__(self, records: Iterable[MlflowRecord]) -> None:
        self._entries: dict[_Keys, list[_Entry]] = defaultdict(list)
        # For each set of keys, its entries by their values on each subset that a query has shared.
        self._tables: dict[_Keys, dict[_Keys, dict[str, list[_Entry]]]] = defaultdict(dict)
        for entry in map(_parse_entry, records):
            self._entries[frozenset(entry.values)].append(entry)

    def find_slots(self, record: MlflowRecord) -> set[str]:
        """Return the `SLOT` tags of `record` and of the indexed records with the same settings."""
        query = _parse_entry(record)
        slots, query_keys = {query.slot}, frozenset(query.values)
        for keys in self._entries:
            if keys != query_keys and query_keys - keys <= (query.default_keys or frozenset()):
                shared_keys = keys & query_keys
                table = self._get_table(keys, shared_keys)
                for entry in table.get(_encode_values(query, shared_keys), ()):
                    if _can_omit_keys(entry, keys - query_keys, query):
                        slots.add(entry.slot)
        return slots

    def _get_table(self, keys: _Keys, shared_keys: _Keys) -> dict[str, list[_Entry]]:
        if shared_keys not in self._tables[keys]:
            table = self._tables[keys][shared_keys] = defaultdict(list)
            for entry in self._entries[keys]:
                table[_encode_values(entry, shared_keys)].append(entry)
        return self._tables[keys][shared_keys]


def _can_omit_keys(entry: _Entry, keys: _Keys, query: _Entry) -> bool:
    """Return whether `entry` equals `query` although only `entry` has `keys`."""
    if entry.default_keys is not None:
        return keys <= entry.default_keys
    # The defaults of `entry` are unknown, so any parameter that `query` lacks counts as removed.
    return not keys or (query.default_keys is not None and all("." in key for key in keys))


def _parse_entry(record: MlflowRecord) -> _Entry:
    default_keys = frozenset(record.parse_tag(DEFAULTS)) if DEFAULTS in record.tags else None
    return _Entry(record.values | record.locations, default_keys, record.tags[SLOT])


def _encode_values(entry: _Entry, keys: _Keys) -> str:
    return json.dumps([entry.values[key] for key in sorted(keys)])
