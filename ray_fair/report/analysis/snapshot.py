"""Save results as one small CSV file, which a report can read in place of MLflow."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from ray_fair.core.errors import InputError
from ray_fair.core.objectives import LINK_METRICS, NODE_METRICS
from ray_fair.core.utility import GAIN, get_gain, is_collapsed
from ray_fair.report.analysis.remarks import REMARKS, parse_note_names
from ray_fair.report.spreadsheet import escape_csv_formulas
from ray_fair.spaces.keys import CATALOGS
from ray_fair.tracking.records import check_format
from ray_fair.tracking.versions import METHOD_KEYS

FORMAT_VERSION = 2
"""Format 1 lacks `_VERSION_COLUMNS` and the column `format`."""

_NUMERIC_COLUMNS = ("seed", "split", "collapsed", "replaced", "seconds", "co2e_grams")
_TEXT_COLUMNS = ("status", "profile", "run_id", "configuration", "notes", "error")
_SETTING_COLUMNS = ("spaces", "settings")
_VERSION_COLUMNS = ("data_checksum", "versions")
_REQUIRED_COLUMNS = [*_NUMERIC_COLUMNS, *_TEXT_COLUMNS, *_SETTING_COLUMNS]
_CONFIGURATION_COLUMNS = [*_SETTING_COLUMNS, *_VERSION_COLUMNS]
"""Columns that are empty where they repeat the previous row of the same configuration."""
_REQUIRED_METRICS = {GAIN} | {
    f"{split}_{name}"
    for metric_spec in (NODE_METRICS, LINK_METRICS)
    for split, names in (
        ("val", (*metric_spec.constrained, *metric_spec.criterion)),
        ("test", (*metric_spec.constrained, *metric_spec.gaps)),
    )
    for name in names
}


def save_snapshot(runs: pd.DataFrame, metrics: set[str], path: Path) -> None:
    """Write `runs` to `path`, with `metrics` and the metrics that selection and tables need.

    Raises:
        InputError: If `path` cannot be written, or is a file that this function did not write.
    """
    metric_columns = [name for name in runs.columns if name in _REQUIRED_METRICS | metrics]
    table = runs.reindex(columns=[*_REQUIRED_COLUMNS, *_VERSION_COLUMNS, "format", *metric_columns])
    table["format"] = FORMAT_VERSION
    table["configuration"] = pd.factorize(table["configuration"])[0] + 1
    for name in ("settings", "versions"):
        table[name] = table[name].map(_minify_json, na_action="ignore")
    for name in _CONFIGURATION_COLUMNS:
        previous_values = table.groupby("configuration")[name].shift()
        table[name] = table[name].mask(table[name] == previous_values)
    table["notes"] = [
        "; ".join(f"{name}: {REMARKS[name]}" for name in parse_note_names(text))
        for text in table["notes"]
    ]
    table[["collapsed", "replaced"]] = table[["collapsed", "replaced"]].astype(int)
    try:
        header = ",".join(_REQUIRED_COLUMNS).encode()
        if path.is_file() and not path.read_bytes().startswith(header):
            raise InputError(f"{path} is not from ray_fair, and would be lost. Give another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        escape_csv_formulas(table).to_csv(
            path, index=False, float_format="%.12g", lineterminator="\n"
        )
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def load_snapshot(paths: Sequence[Path]) -> pd.DataFrame:
    """Read and join files that `save_snapshot` wrote.

    A configuration comes from the last file that has it, so no mean mixes two files. A run is
    marked as `replaced` if a later file has another version of its dataset or of a method.

    Raises:
        InputError: If a file is unreadable, or has another or a newer format.
    """
    frames, later_settings, current_versions = [], set[str](), dict[str, str]()
    for index, path in reversed(list(enumerate(paths))):
        runs = _read_file(path)
        runs["configuration"] += f" in file {index}"
        runs = runs[~runs["settings"].map(_normalize_settings).isin(later_settings)]
        versions_by_text = {text: json.loads(text) for text in runs["versions"].unique()}
        outdated_texts = [
            text
            for text, versions in versions_by_text.items()
            if any(current_versions.get(name, value) != value for name, value in versions.items())
        ]
        runs = runs.assign(replaced=runs["replaced"] | runs["versions"].isin(outdated_texts))
        frames.append(runs)
        current_runs = runs[~runs["replaced"]]
        later_settings.update(map(_normalize_settings, current_runs["settings"].unique()))
        for text in current_runs["versions"].unique():
            current_versions |= versions_by_text[text]
    return pd.concat(frames[::-1], ignore_index=True)


def _read_file(path: Path) -> pd.DataFrame:
    text_columns = [*_TEXT_COLUMNS, *_CONFIGURATION_COLUMNS]
    try:
        dtypes = dict.fromkeys([*text_columns, "format"], "str")
        runs = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
        for stored_format in runs.pop("format").unique() if "format" in runs else ():
            check_format(stored_format, str(path), FORMAT_VERSION)
        runs = runs.assign(**{name: None for name in _VERSION_COLUMNS if name not in runs})
        runs[text_columns] = runs[text_columns].replace(r"^'(?=[=+\-@\t\r'])", "", regex=True)
        runs[_CONFIGURATION_COLUMNS] = runs.groupby("configuration")[_CONFIGURATION_COLUMNS].ffill()
        default_versions = runs["settings"].map(_get_format_1_versions)
        runs["versions"] = runs["versions"].where(runs["versions"].notna(), default_versions)
        if not all(isinstance(json.loads(text), dict) for text in runs["versions"].unique()):
            raise ValueError("its versions are not JSON objects")
        known_columns = [*_REQUIRED_COLUMNS, *_VERSION_COLUMNS]
        metric_dtypes = dict.fromkeys(runs.columns.difference(known_columns), float)
        runs = runs.astype({"seed": int, "collapsed": bool, "replaced": bool, **metric_dtypes})
        runs = runs[[*known_columns, *metric_dtypes]]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is not a file from `ray-fair report --save`: {reason}") from None
    runs = runs.drop_duplicates(["configuration", "seed"], ignore_index=True)
    if GAIN not in runs and (rows := runs.filter(regex="^val_").to_dict("records")):
        runs[GAIN] = [get_gain(row) for row in rows]
        runs["collapsed"] |= np.array([is_collapsed(row) for row in rows], bool)
    return runs


@cache
def _minify_json(text: str) -> str:
    return json.dumps(json.loads(text), separators=(",", ":"))


@cache
def _get_format_1_versions(settings: str) -> str:
    """Validate `settings`, and return the versions that its methods had in format 1, as JSON."""
    values = json.loads(settings)
    if not {"dataset", "protocol"} < set(values):
        raise ValueError("its settings lack a dataset or a protocol")
    components = [f"{key}={values[key]}" for key in METHOD_KEYS if key in values]
    versions = {name: "2" if name == "decoder=head" else "1" for name in components}
    versions |= {"metrics=node": "2"} if "model" in values else {"metrics=link_prediction": "1"}
    return json.dumps(versions)


@cache
def _normalize_settings(settings: str) -> str:
    """Add the default of each parameter that `settings` predates, and sort the keys."""
    values = json.loads(settings)
    for key in values.keys() & CATALOGS.keys():
        # A user's model or decoder has the trainer's parameters, with the defaults of `gcn`.
        if method := CATALOGS[key].get(values[key]) or CATALOGS[key].get("gcn"):
            for name, field in method.params.model_fields.items():
                values.setdefault(f"{key}.{field.alias or name}", field.default)
    return json.dumps(values, sort_keys=True)
