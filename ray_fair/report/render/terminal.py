"""The summary that a sweep prints: means over seeds, the selected configurations, and failures."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ray_fair.core.objectives import Direction, MetricSpec, get_metric_spec, is_tunable
from ray_fair.core.paths import get_distinct_labels
from ray_fair.core.utility import MIN_RELATIVE_GAIN
from ray_fair.report.analysis.remarks import count_remarks, format_remarks
from ray_fair.report.analysis.selection import (
    find_pareto_front,
    get_key_columns,
    group_by_split,
    group_comparable_runs,
    group_runs,
    select_configuration,
)
from ray_fair.report.labels import format_label
from ray_fair.spaces.keys import CATALOGS

MAX_ERROR_COUNT = 5
"""The number of distinct error messages that a summary lists."""
_NO_WINNER = "no winner"


def format_summary(
    runs: pd.DataFrame,
    objectives: Mapping[str, Direction] | None = None,
    searched_keys: Sequence[str] = (),
) -> str:
    """Return the text summary of `runs`.

    Args:
        runs: The results of one space, as from `load_results`.
        objectives: The objectives of an Optuna search. With several, the Pareto front is included.
        searched_keys: The keys that the search sampled from a range.
    """
    if runs.empty:
        return "No runs are recorded."
    runs = disambiguate_paths(runs)
    is_node_run = runs["model"].notna() if "model" in runs else pd.Series(False, runs.index)
    sections: list[str] = []
    for _, task_runs in runs.groupby(is_node_run):
        task_runs = task_runs.drop(
            columns=[key for key in get_key_columns(task_runs) if task_runs[key].isna().all()]
        )
        sections += _format_task(task_runs, objectives, searched_keys)
    emissions = (
        f"Estimated emissions, shared stages included: {runs['co2e_grams'].sum():.3g} g CO₂e."
    )
    sections += [_format_reconstructions(runs), emissions, _format_failures(runs)]
    return "\n\n".join(filter(None, sections))


def disambiguate_paths(runs: pd.DataFrame) -> pd.DataFrame:
    """Replace the paths in the key columns that would get equal labels by distinct labels."""
    for key in get_key_columns(runs):
        if labels := get_distinct_labels(runs[key].unique()):
            runs = runs.assign(**{key: runs[key].replace(labels)})
    return runs


def find_varying_keys(runs: pd.DataFrame) -> list[str]:
    """Return the choices that vary, and the parameters that vary among equal choices."""
    keys = get_key_columns(runs)
    choices = [key for key in keys if "." not in key and key != "split_seed"]
    value_counts = runs.groupby(choices, dropna=False)[keys].nunique(dropna=False).max()
    varying_keys = [
        key
        for key in keys
        if (runs[key].nunique(dropna=False) if key in choices else value_counts[key]) > 1
    ]
    # A replaced run has the same settings as its successor, so `replaced` distinguishes them.
    return [*varying_keys, "replaced"] if runs["replaced"].any() else varying_keys


def format_constant_settings(runs: pd.DataFrame, varying_keys: Sequence[str]) -> str:
    """Return `key=value` for each choice that is not among `varying_keys`."""
    keys = [key for key in get_key_columns(runs) if "." not in key or key == "encoder.lm"]
    return ", ".join(
        f"{key}={' or '.join(map(format_label, runs[key].dropna().unique()))}"
        for key in [*keys, "profile"]
        if key not in varying_keys and runs[key].notna().any()
    )


def _format_task(
    runs: pd.DataFrame, objectives: Mapping[str, Direction] | None, searched_keys: Sequence[str]
) -> Iterator[str]:
    metric_spec, keys = get_metric_spec(get_key_columns(runs)), find_varying_keys(runs)
    metrics = [f"test_{name}" for name in metric_spec.displayed]
    yield _format_table(
        f"{format_constant_settings(runs, keys)}\n"
        "Test scores in percent: mean ± population std over seeds.",
        [_build_row(group, keys, metrics) for group in group_runs(runs, ["configuration"])],
    )
    condition_keys = [key for key in keys if not is_tunable(key) and key not in searched_keys]
    criterion = objectives if objectives and len(objectives) == 1 else None
    split_rows, mean_rows, front_rows = [], [], []
    for candidates in group_comparable_runs(runs, searched_keys):
        if candidates["configuration"].nunique() < 2:
            continue
        conditions, selected_runs = _get_labels(candidates, condition_keys), []
        for split_runs in group_by_split(candidates, metric_spec):
            selected_runs.append(select_configuration(split_runs, metric_spec, criterion))
            labels = {**conditions, "split": _format_split(split_runs)}
            split_rows.append(labels | _build_row(selected_runs[-1], keys, metrics))
            if objectives and not criterion:
                front = group_runs(find_pareto_front(split_runs, objectives), ["configuration"])
                front_rows += [_build_row(group, keys, [*objectives, *metrics]) for group in front]
        if len(selected_runs) > 1:
            mean_rows.append(conditions | _build_mean_row(selected_runs, metrics))
    if front_rows:
        yield _format_table("The Pareto front on validation.", front_rows)
    if split_rows:
        rule = _describe_selection_rule(metric_spec, criterion)
        yield _format_table(f"What validation chose on each split: {rule}.", split_rows)
    if any(row["remarks"] == _NO_WINNER for row in split_rows):
        yield (
            "No winner: each configuration failed, had an undefined criterion, or was no better "
            "than a constant predictor on validation. Try more epochs or other hyperparameters."
        )
    if mean_rows:
        yield _format_table("Mean test scores of those choices.", mean_rows)


def _build_row(runs: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str]) -> dict[str, str]:
    if runs.empty:
        return {"remarks": _NO_WINNER}
    is_finished = runs["status"] == "finished"
    return {
        **_get_labels(runs, keys),
        "seeds": str(is_finished.sum()),
        **{name.removeprefix("test_"): _format_mean(runs[name][is_finished]) for name in metrics},
        "remarks": format_remarks(count_remarks(is_finished, runs["collapsed"], runs["notes"])),
    }


def _build_mean_row(
    selected_runs: Sequence[pd.DataFrame], metrics: Sequence[str]
) -> dict[str, str]:
    """Average the runs selected on each split, and count the splits without any."""
    row = _build_row(pd.concat(selected_runs), [], metrics)
    if 0 < (empty_count := sum(runs.empty for runs in selected_runs)) < len(selected_runs):
        remark = f"{_NO_WINNER} on {empty_count} of {len(selected_runs)} splits"
        row["remarks"] = ", ".join(filter(None, [remark, row["remarks"]]))
    return row


def _format_mean(values: pd.Series) -> str:
    percentages = values.dropna() * 100
    if percentages.empty:
        return "undefined" if len(values) else ""
    text = f"{percentages.mean():.2f}"
    if len(percentages) > 1:
        text += f" ± {percentages.std(ddof=0):.2f}"
    if len(percentages) < len(values):
        text += f" ({len(percentages)} of {len(values)} seeds)"
    return text


def _get_labels(runs: pd.DataFrame, keys: Sequence[str]) -> dict[str, str]:
    return {key: format_label(runs[key].iloc[0]) for key in keys}


def _format_split(runs: pd.DataFrame) -> str:
    return "all" if runs["split"].nunique() > 1 else format_label(runs["split"].iloc[0]) or "given"


def _describe_selection_rule(
    metric_spec: MetricSpec, criterion: Mapping[str, Direction] | None
) -> str:
    objective_texts = [f"{direction} {name}" for name, direction in (criterion or {}).items()]
    objective_text = (
        objective_texts[0] if objective_texts else f"lowest {' + '.join(metric_spec.criterion)}"
    )
    return (
        f"the {objective_text} within a {metric_spec.tolerance * 100:g}-point margin of the best "
        f"{' and '.join(metric_spec.constrained)},\namong the configurations with "
        f"{MIN_RELATIVE_GAIN:.0%} of the best gain over a constant predictor"
    )


def _format_table(title: str, rows: Sequence[Mapping[str, str]]) -> str:
    table = pd.DataFrame(rows).fillna("")
    remarks = table.pop("remarks")
    if remarks.any():
        table["remarks"] = remarks
    short_names = [name.rpartition(".")[2] for name in table.columns]
    table.columns = [
        short_name if short_names.count(short_name) == 1 else name
        for name, short_name in zip(table.columns, short_names, strict=True)
    ]
    widths = {name: table[name].str.len().max() + 1 for name in table.columns}
    return f"{title}\n{table.to_string(index=False, col_space=widths)}"


def _format_reconstructions(runs: pd.DataFrame) -> str:
    names = ", ".join(
        sorted(
            name
            for key in CATALOGS.keys() & set(runs.columns)
            for name, method in CATALOGS[key].items()
            if method.is_reconstruction and (runs[key] == name).any()
        )
    )
    return f"Reconstructions, which may differ from their authors' code: {names}." if names else ""


def _format_failures(runs: pd.DataFrame) -> str:
    error_counts = runs["error"].value_counts()
    if error_counts.empty:
        return ""
    headline = f"{error_counts.sum()} of {len(runs)} runs failed"
    headline += ", so no trial was usable:" if error_counts.sum() == len(runs) else ":"
    lines = [f"  {count} × {error}" for error, count in error_counts.head(MAX_ERROR_COUNT).items()]
    return "\n".join([headline, *lines, "Each run's MLflow tag ray_fair.error has the details."])
