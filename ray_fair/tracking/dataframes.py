"""Convert the records of runs to a DataFrame with one row per run."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from ray_fair.core.emissions import split_shared_costs
from ray_fair.core.objectives import get_metric_spec, substitute_group_names
from ray_fair.core.paths import Paths
from ray_fair.core.stages import compute_digest
from ray_fair.core.utility import GAIN, get_gain, is_collapsed
from ray_fair.tracking import records as tag
from ray_fair.tracking.reader import RecordReader
from ray_fair.tracking.records import MlflowRecord

log = logging.getLogger("ray_fair")
_RUN_COLUMNS = ("seed", "status", "collapsed", "profile", "run_id", "seconds", "co2e_grams")
_IDENTITY_COLUMNS = ("device", "threads", "split", "configuration", "data_checksum", "replaced")


def read_results(paths: Paths, space: str, *, replaced: bool = False) -> pd.DataFrame:
    """Return the runs of `space`, a name or a path. With `replaced`, include outdated runs."""
    reader = RecordReader(paths)
    (records,) = reader.read_records(reader.resolve_experiments([space]))
    runs = [record for record in records if record.is_ended_run]
    visible_runs = [run for run in runs if replaced or not run.is_replaced]
    if hidden_count := len(runs) - len(visible_runs):
        log.warning(
            f"Outdated runs hidden: {hidden_count}. They used another version of the data or of a "
            "method. Sweep again to update them, or show them with --replaced (replaced=True)."
        )
    return build_results_frame(visible_runs)


def build_results_frame(records: Iterable[MlflowRecord]) -> pd.DataFrame:
    """Return a row for each run in `records`, sorted by the keys and the seed."""
    runs = list(records)
    rows, key_tuples, metric_names = [], dict[tuple[str, ...], None](), set[str]()
    configuration_ids = _assign_configuration_ids(runs)
    for run, values in zip(runs, get_display_values(runs), strict=True):
        key_tuples[tuple(values)] = None
        scores = substitute_group_names(run.scores, _get_group_names(run))
        metric_names.update(scores)
        row = {**values, **scores, **_get_run_columns(run)}
        rows.append(row | {"configuration": configuration_ids[run.run_id]})
    keys = _order_keys(key_tuples)
    metric_names.update(_get_required_metrics(key_tuples))
    columns = [
        *keys,
        *_RUN_COLUMNS,
        *sorted(metric_names),
        *_IDENTITY_COLUMNS,
        "notes",
        "error",
    ]
    frame = pd.DataFrame(rows, columns=columns)
    frame["co2e_grams"] = split_shared_costs([run.parse_tag(tag.CO2E) for run in runs])
    for key in [*keys, "split", "threads"]:
        # An integer column keeps an integer dtype even if some runs have no value.
        if frame[key].hasnans and all(type(row.get(key)) in (int, type(None)) for row in rows):
            frame[key] = frame[key].astype("Int64")
    # The copy consolidates the blocks that astype split, or pandas warns when a column is added.
    frame = frame.astype(dict.fromkeys(metric_names, float)).copy()
    return frame.sort_values([*keys, "seed"], key=_get_sort_key, ignore_index=True)


def get_display_values(runs: Sequence[MlflowRecord]) -> list[dict[str, Any]]:
    """Return each run's values, with the directory of any method whose name is ambiguous."""
    distinct_runs = {run.tags[tag.SLOT]: run for run in runs}
    values_by_slot = {slot: run.values for slot, run in distinct_runs.items()}
    slots_by_method: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for slot, run in distinct_runs.items():
        for key, location in run.locations.items():
            slots_by_method[key, values_by_slot[slot][key]][slot] = location
    for (key, _), location_by_slot in slots_by_method.items():
        if len(set(location_by_slot.values())) > 1:
            for slot, location in location_by_slot.items():
                values_by_slot[slot][key] = location
    return [values_by_slot[run.tags[tag.SLOT]] for run in runs]


def _assign_configuration_ids(runs: Sequence[MlflowRecord]) -> dict[str, str]:
    """Map run ids to configuration keys, made unique where a key has several groups of runs.

    A key has no paths, and does not cover the files that a user's method reads.
    """
    first_groups: dict[str, tuple[bool, str]] = {}
    configuration_ids = {}
    for run in sorted(runs, key=lambda run: run.is_replaced):
        key, group = run.tags[tag.CONFIGURATION], (run.is_replaced, run.tags[tag.SLOT])
        is_first_group = first_groups.setdefault(key, group) == group
        configuration_ids[run.run_id] = key if is_first_group else compute_digest([key, group])
    return configuration_ids


def _get_group_names(run: MlflowRecord) -> list[str]:
    """Return the group names of `run`, with the index for any name lost to tag truncation."""
    names = list(run.parse_tag(tag.GROUPS, []))
    if not run.tags.get(tag.GROUPS, "]").endswith("]"):
        names += [f"group {index}" for index in range(len(names), len(run.metrics))]
    return names


def _get_run_columns(run: MlflowRecord) -> dict[str, Any]:
    notes = run.parse_tag(tag.NOTES, {})
    return {
        "seed": int(run.params["seed"]),
        "status": run.status.lower(),
        "collapsed": json.loads(run.tags[tag.COLLAPSED]) or is_collapsed(run.metrics),
        "profile": run.params["profile"] or None,
        "run_id": run.run_id,
        "seconds": run.metrics.get("seconds"),
        GAIN: get_gain(run.metrics),
        "device": run.params["device"],
        "threads": run.parse_tag(tag.THREADS),
        "split": run.parse_tag(tag.SPLIT),
        "data_checksum": run.tags.get(tag.DATA_CHECKSUM),
        "replaced": run.is_replaced,
        "notes": "; ".join(f"{name}: {note}" for name, note in notes.items()) or None,
        "error": run.tags.get(tag.ERROR, "").partition("\n")[0] or None,
    }


def _get_required_metrics(key_tuples: Iterable[Sequence[str]]) -> set[str]:
    """Return the metrics that have a column even if no run defines them."""
    metric_specs = {get_metric_spec(keys) for keys in key_tuples}
    names = [name for spec in metric_specs for name in (*spec.constrained, *spec.gaps)]
    return {GAIN, *(f"{split}_{name}" for split in ("val", "test") for name in names)}


def _order_keys(key_tuples: Iterable[Sequence[str]]) -> list[str]:
    """Return the distinct keys, with each choice followed by its parameters."""
    keys = list(dict.fromkeys(key for key_tuple in key_tuples for key in key_tuple))
    return sorted(keys, key=lambda key: keys.index(key.partition(".")[0]))


def _get_sort_key(column: pd.Series) -> pd.Series:
    """Return a key that sorts numbers numerically and text alphabetically, with `none` first."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    return column.astype(str).replace("none", "")
