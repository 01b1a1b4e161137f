"""FairTAG's fourteen claims, as comparisons between configurations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ray_fair.report.analysis.claims import ClaimSpec, Comparison, compare_pair, compare_trend
from ray_fair.report.analysis.matching import RunFilter
from ray_fair.report.labels import get_display_name, get_heading, is_score

DATASETS = ("cora", "citeseer", "pubmed", "pokec_n")
ABLATION_DATASETS = ("cora", "pokec_n")
GAMMAS = (0.1, 0.2, 0.3, 0.4, 0.5, 1)
ANPO_STEPS = {"encoder.beta": (0.1, 0.3, 0.5), "encoder.lambda": (0, 10, 30)}
SCALE_SETTINGS = {"decoder.lr": 1e-4}
T5_SETTINGS = {"encoder.lm": "sentence-transformers/sentence-t5-large"}

_AUC, _DP, _EO = "test_auc", "test_dp_m", "test_eo_m"
_BASELINES = ("shallow", "vanilla", "glem", "simteg")


def make_link_filter(encoder: str, decoder: str = "gcn", **params: Any) -> RunFilter:
    """Return the filter of a link run. `params` are parameters of the decoder."""
    decoder_settings = {f"decoder.{name}": value for name, value in params.items()}
    return {"encoder": encoder, "decoder": decoder, **decoder_settings}


def _make_encoder_filters(encoders: Sequence[str], **options: Any) -> dict[str, RunFilter]:
    return {get_display_name(encoder): make_link_filter(encoder, **options) for encoder in encoders}


def _compare_all_pairs(
    high: Mapping[str, RunFilter], low: Mapping[str, RunFilter], metric: str, prefix: str = ""
) -> list[Comparison]:
    return [
        compare_pair(
            f"{prefix}{get_heading(metric)}: {first} − {second}", high[first], low[second], metric
        )
        for first in high
        for second in low
    ]


def _compare_to_baselines(
    proposed: Mapping[str, RunFilter],
    baselines: Mapping[str, RunFilter],
    *metrics: str,
    prefix: str = "",
) -> list[Comparison]:
    """Return comparisons that `proposed` has a higher score or lower gap than each baseline."""
    comparisons = []
    for metric in metrics:
        if is_score(metric):
            comparisons += _compare_all_pairs(proposed, baselines, metric, prefix)
        else:
            pairs = _compare_all_pairs(baselines, proposed, metric, prefix)
            comparisons += [replace(comparison, fairer_arm=1) for comparison in pairs]
    return comparisons


def _compare_to_encoders(
    baselines: Sequence[str] = _BASELINES, prefix: str = "", **options: Any
) -> list[Comparison]:
    return _compare_to_baselines(
        _make_encoder_filters(["fairtag"], **options),
        _make_encoder_filters(baselines, **options),
        _AUC,
        _DP,
        _EO,
        prefix=prefix,
    )


def _make_node_filters(encoders: Sequence[str], model: str = "mlp") -> dict[str, RunFilter]:
    return {
        get_display_name(encoder if model == "mlp" else model): {"model": model, "encoder": encoder}
        for encoder in encoders
    }


def _build_claim(
    name: str, title: str, space: str, comparisons: list[Comparison], **options: Any
) -> ClaimSpec:
    return ClaimSpec(
        name=f"Claim {name}",
        title=title,
        space=f"fairtag_{space}",
        comparisons=comparisons,
        **{"datasets": DATASETS, **options},
    )


_FAIRTAG, _FAIRTAG_FILTER = _make_encoder_filters(["fairtag"]), make_link_filter("fairtag")
_EDGE_DROPPING = {
    get_display_name(edges): make_link_filter("shallow", edges=edges)
    for edges in ("fairdrop", "dropedge")
}
_FAIR_DECODERS = {
    get_display_name(decoder): make_link_filter("shallow", decoder)
    for decoder in ("fairgt", "gfame")
}
_FAIR_GNNS = {
    name: run_filter
    for model in ("fairvgnn", "fairsin", "fairgat")
    for name, run_filter in _make_node_filters(["shallow"], model).items()
}
_ANPO_ARMS = [
    ({**_FAIRTAG_FILTER, key: step}, _DP) for key, steps in ANPO_STEPS.items() for step in steps
]

CLAIMS = [
    _build_claim(
        "1",
        "Language models, and then tuning, reduce the embedding distance within groups",
        "main",
        [
            comparison
            for before, after in pairwise(("shallow", "vanilla", "simteg"))
            for comparison in _compare_all_pairs(
                _make_encoder_filters([before]), _make_encoder_filters([after]), "intra_distance"
            )
        ],
        notes=["The distance depends on each embedding's scale; Table 1 also has a ratio."],
    ),
    _build_claim(
        "2",
        "SimTeG and GLEM have a higher AUC and a wider ΔDP_m than shallow features",
        "main",
        [
            comparison
            for metric in (_AUC, _DP)
            for comparison in _compare_all_pairs(
                _make_encoder_filters(["simteg", "glem"]),
                _make_encoder_filters(["shallow"]),
                metric,
            )
        ],
    ),
    _build_claim(
        "3",
        "FairTAG has a narrower ΔDP_m and ΔEO_m than each other encoder",
        "main",
        _compare_to_baselines(_FAIRTAG, _make_encoder_filters(_BASELINES), _DP, _EO),
    ),
    _build_claim(
        "4",
        "FairTAG has a higher AUC than each other encoder",
        "main",
        _compare_to_baselines(_FAIRTAG, _make_encoder_filters(_BASELINES), _AUC),
    ),
    _build_claim("5a", "Claims 3 and 4 hold with GAT", "main", _compare_to_encoders(decoder="gat")),
    _build_claim(
        "5b",
        "Claims 3 and 4 hold with wider and deeper decoders",
        "scale",
        [
            comparison
            for hidden, layers in ((800, 2), (200, 4), (200, 8))
            for comparison in _compare_to_encoders(
                _BASELINES[1:],
                f"{hidden} × {layers}, ",
                hidden=hidden,
                layers=layers,
                lr=SCALE_SETTINGS["decoder.lr"],
            )
        ],
        datasets=["pokec_n"],
    ),
    _build_claim(
        "5c",
        "Claims 3 and 4 hold with sentence-t5-large",
        "backbones",
        _compare_to_encoders(),
        settings=T5_SETTINGS,
    ),
    _build_claim(
        "6",
        "FairTAG beats the decoder-side methods on AUC and ΔDP_m",
        "decoders",
        _compare_to_baselines(_FAIRTAG, _EDGE_DROPPING | _FAIR_DECODERS, _AUC, _DP),
    ),
    _build_claim(
        "7",
        "FairTAG with edge dropping has a narrower ΔDP_m than either alone",
        "decoders",
        [
            comparison
            for name, dropping_filter in _EDGE_DROPPING.items()
            for comparison in _compare_to_baselines(
                {f"FairTAG with {name}": {**dropping_filter, "encoder": "fairtag"}},
                {**_FAIRTAG, name: dropping_filter},
                _DP,
            )
        ],
    ),
    _build_claim(
        "8",
        "Removing either stage widens ΔDP_m",
        "ablation",
        _compare_to_baselines(
            _FAIRTAG, _make_encoder_filters(["fairtag_no_anpo", "fairtag_no_fsed"]), _DP
        ),
    ),
    _build_claim(
        "9",
        "AUC and ΔDP_m both rise with γ",
        "ablation",
        [
            compare_trend(
                f"{get_heading(metric)}: slope over γ",
                _FAIRTAG_FILTER,
                "encoder.gamma",
                GAMMAS,
                metric,
            )
            for metric in (_AUC, _DP)
        ],
        datasets=ABLATION_DATASETS,
    ),
    _build_claim(
        "10",
        "β moves ΔDP_m more than λ does, and λ steadies the AUC during ANPO",
        "ablation",
        [
            Comparison(
                "ΔDP_m: range over β − range over λ",
                _ANPO_ARMS,
                lambda values: np.ptp(values[:, :3], axis=1) - np.ptp(values[:, 3:], axis=1),
            ),
            *(
                compare_pair(
                    f"Std of the AUC over checkpoints: λ = 0 − λ = {penalty}",
                    {**_FAIRTAG_FILTER, "encoder.lambda": 0},
                    {**_FAIRTAG_FILTER, "encoder.lambda": penalty},
                    "anpo_auc_spread",
                )
                for penalty in (10, 30)
            ),
        ],
        datasets=ABLATION_DATASETS,
    ),
    _build_claim(
        "11",
        "The GCN raises both AUC and ΔDP_m over the link head alone",
        "ablation",
        [
            comparison
            for metric in (_AUC, _DP)
            for comparison in _compare_all_pairs(
                {"GCN": _FAIRTAG_FILTER}, {"link head": make_link_filter("fairtag", "head")}, metric
            )
        ],
    ),
    _build_claim(
        "12",
        "ΔDP_m grows with the decoder's depth",
        "scale",
        [
            compare_trend(
                "FairTAG, ΔDP_m: slope over 2, 4 and 8 layers",
                {**_FAIRTAG_FILTER, **SCALE_SETTINGS},
                "decoder.layers",
                (2, 4, 8),
                _DP,
            )
        ],
        datasets=["pokec_n"],
    ),
    _build_claim(
        "13",
        "On nodes, FairTAG is the most accurate, and the fairest encoder",
        "transfer",
        [
            *_compare_to_baselines(
                _make_node_filters(["fairtag"]),
                _make_node_filters(_BASELINES) | _FAIR_GNNS,
                "test_accuracy",
            ),
            *_compare_to_baselines(
                _make_node_filters(["fairtag"]),
                _make_node_filters(_BASELINES),
                "test_delta_sp",
                "test_delta_eo_pos",
            ),
        ],
        datasets=["pokec_n", "pokec_z"],
    ),
    _build_claim(
        "14",
        "FSED keeps more of the inter positives and of the intra negatives",
        "main",
        [
            Comparison(
                f"Share of {label}s kept: {more} − {fewer}",
                [
                    (_FAIRTAG_FILTER, f"kept_{label}_{more}"),
                    (_FAIRTAG_FILTER, f"kept_{label}_{fewer}"),
                ],
            )
            for label, more, fewer in (
                ("positive", "inter", "intra"),
                ("negative", "intra", "inter"),
            )
        ],
    ),
]
