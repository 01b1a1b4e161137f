"""Factories of result rows with random metrics and real settings. Nothing is trained."""

import json

import numpy as np
import pandas as pd

from ray_fair.core.configuration import resolve_choice
from ray_fair.core.stages import compute_digest
from ray_fair.data.published import PUBLISHED_DATASETS
from ray_fair.report.analysis.matching import get_expected_stats
from ray_fair.report.contents import PAPERS
from ray_fair.spaces.grid import iterate_points
from ray_fair.spaces.keys import get_method, get_planner, get_settings
from ray_fair.spaces.space import create_single_run_space, load_space

SPECS = [s for paper in PAPERS.values() for s in (*paper.tables, *paper.figures, *paper.claims)]
METRICS = sorted(
    {m for spec in SPECS for row in getattr(spec, "rows", ()) for m in row.metrics.values()}
    | {
        m
        for spec in SPECS
        for comparison in getattr(spec, "comparisons", ())
        for _, m in comparison.arms
    }
    | {f"val_{name}" for name in ("accuracy", "auc", "delta_sp", "delta_eo", "dp_m")}
)


def resolve_settings(point):
    planner, dataset = get_planner(point), point["dataset"]
    point = planner.canonicalize_point(point)
    stats = get_expected_stats(dataset if dataset in PUBLISHED_DATASETS else "dblp")
    values = get_settings(point).model_dump()
    for key in ("dataset", *planner.CATALOGS):
        params = resolve_choice(
            key, point[key], get_method(key, point), point, dataset, stats
        ).params
        values[key] = point[key]
        values |= {f"{key}.{k}": v for k, v in params.model_dump(by_alias=True).items()}
    return values


def make_rows(values, seeds, space, profile=None, **columns):
    """Return one row per seed. A list among `columns` has one item per seed."""
    key = compute_digest(values)
    rng = np.random.default_rng(int(key[:8], 16))
    means = [0.9 if "auc" in metric or "accuracy" in metric else 0.15 for metric in METRICS]
    means += rng.normal(0, 0.02, len(METRICS))
    return [
        {
            "seed": seed,
            "status": "finished",
            "collapsed": False,
            "profile": profile,
            "run_id": compute_digest([key, seed]),
            "seconds": 1.0,
            "co2e_grams": 0.1,
            **dict(zip(METRICS, means + rng.normal(0, 0.01, len(METRICS)), strict=True)),
            "split": seed,
            "configuration": key,
            "replaced": False,
            "notes": None,
            "error": None,
            "settings": json.dumps(values),
            "spaces": space,
            "experiment": "1",
            **{
                name: value[index] if isinstance(value, list) else value
                for name, value in columns.items()
            },
        }
        for index, seed in enumerate(seeds)
    ]


def make_run_rows(point, space="nifa_main", seeds=range(1, 6), **columns):
    (cell,) = create_single_run_space(point, 1).cells
    return make_rows(resolve_settings(next(iterate_points(cell))), seeds, space, **columns)


def make_sweep_rows(name, profile=None, seeds=None, **overrides):
    space = load_space(name, profile, overrides)
    points = (resolve_settings(point) for cell in space.cells for point in iterate_points(cell))
    return [
        row
        for values in points
        for row in make_rows(values, seeds or space.seeds, space.name, profile)
    ]


def make_frame(*row_lists):
    """Return the rows in the format of `Report.runs`, with one row per distinct run."""
    runs = pd.DataFrame([row for rows in row_lists for row in rows])
    runs["spaces"] = runs.groupby("run_id")["spaces"].transform(lambda s: "/".join(s.unique()))
    return runs.drop_duplicates("run_id", ignore_index=True)
