"""Display names of methods, datasets and metrics, and number formatting."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ray_fair.core.registry import Scalar, get_short_method_name
from ray_fair.spaces.keys import CATALOGS

_DISPLAY_NAMES = {
    **{name: name.upper() for name in ("dblp", "nba", "gcn", "gat", "appnp", "sgc", "mlp")},
    **{name: name.upper().replace("_", "-") for name in ("nifa", "nifa_u", "nifa_h", "nifa_i")},
    "pokec_z": "Pokec-z",
    "pokec_n": "Pokec-n",
    "cora": "Cora",
    "citeseer": "CiteSeer",
    "pubmed": "PubMed",
    "graphsage": "GraphSAGE",
    "fairgnn": "FairGNN",
    "fairvgnn": "FairVGNN",
    "fairsin": "FairSIN",
    "fairgat": "FairGAT",
    "fagnn": "FA-GNN",
    "fate": "FATE",
    "gfair": "G-FairAttack",
    "antidote": "Antidote",
    "true_poisoning": "true poisoning",
    "shallow": "Shallow",
    "vanilla": "Vanilla LM",
    "simteg": "SimTeG",
    "glem": "GLEM",
    "fairtag": "FairTAG",
    "fairtag_no_anpo": "FairTAG without ANPO",
    "fairtag_no_fsed": "FairTAG without FSED",
    "fairdrop": "FairDrop",
    "dropedge": "DropEdge",
    "fairgt": "FairGT",
    "gfame": "G-FAME++",
    "head": "link head",
}
_HEADINGS = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "delta_sp": "ΔSP",
    "delta_eo": "ΔEO",
    "delta_eo_pos": "ΔEO-pos",
    **{f"{gap}_{dyads}": f"Δ{gap.upper()}_{dyads}" for gap in ("dp", "eo") for dyads in "mgs"},
    "intra_distance": "Intra distance",
    "distance_ratio": "Intra ÷ inter",
}
_FRACTION_METRIC = re.compile(r"(val_|test_|anpo_|kept_)(?!spread)")
_RECONSTRUCTIONS = {
    name for catalog in CATALOGS.values() for name in catalog if catalog[name].is_reconstruction
}
RECONSTRUCTION_NOTE = "* A reconstruction, which may differ from what its authors ran."


def get_display_name(value: Scalar) -> str:
    """Return a method's name, starred for a reconstruction, or a dataset's name or file name."""
    text = str(value)
    if Path(text).is_absolute():
        return Path(text).name
    name = _DISPLAY_NAMES.get(text, text)
    return f"{name}*" if text in _RECONSTRUCTIONS else name


def find_reconstructions(settings: Mapping[str, Scalar]) -> list[str]:
    """Return the display names of the methods in `settings` that are reconstructions."""
    return [get_display_name(settings[k]) for k in CATALOGS if settings.get(k) in _RECONSTRUCTIONS]


def get_heading(metric: str) -> str:
    """Return the column heading of `metric`."""
    return _HEADINGS.get(metric.removeprefix("test_"), metric)


def get_display_scale(metric: str) -> int:
    """Return 100 for a fraction, which is shown in percent, and 1 for a distance or a count."""
    return 100 if _FRACTION_METRIC.match(metric) else 1


def is_score(metric: str) -> bool:
    """Return whether `metric` is an accuracy or an AUC."""
    return "accuracy" in metric or "auc" in metric


def format_setting(value: object) -> str:
    """Format a setting's value for a note, with `null` for None."""
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def format_label(value: Any) -> str:
    """Format a setting's value for a row label or an axis. A missing value is left empty."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"
    return Path(value).name if str(value).startswith("/") else get_short_method_name(value)


def format_count(count: int, noun: str) -> str:
    """Return, for example, `1 seed` or `3 seeds`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
