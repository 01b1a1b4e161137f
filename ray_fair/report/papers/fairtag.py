"""FairTAG's tables and figures."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ray_fair.core.registry import Scalar
from ray_fair.core.results import ANPO_CHECKPOINT_COUNT
from ray_fair.report.analysis.cells import RowSpec, TableSpec
from ray_fair.report.labels import get_display_name, get_heading
from ray_fair.report.papers.fairtag_claims import (
    ABLATION_DATASETS,
    ANPO_STEPS,
    CLAIMS,
    DATASETS,
    GAMMAS,
    SCALE_SETTINGS,
    T5_SETTINGS,
    make_link_filter,
)
from ray_fair.report.papers.paper import (
    CellLocation,
    Paper,
    PublishedRecord,
    build_dataset_table,
    build_published_table,
    get_test_columns,
)
from ray_fair.report.render.paper_figures import FigureSpec

_SHALLOW_METHOD_FILTERS = {
    "fairdrop": make_link_filter("shallow", edges="fairdrop"),
    "dropedge": make_link_filter("shallow", edges="dropedge"),
    "fairgt": make_link_filter("shallow", "fairgt"),
    "gfame": make_link_filter("shallow", "gfame"),
}
_MAIN_METRICS = ("auc", "dp_m", "eo_m")
_FAIR_GNNS = ("fairvgnn", "fairsin", "fairgat")
_INCOMPARABLE_REASONS = {
    "1": "the paper does not define its distance",
    "4": "the paper gives neither its node split nor its MLP",
    "10": "the paper does not name this table's decoder",
}
_POKEC_REASON = "the paper's Pokec graphs have other counts, and its texts are unpublished"
_DISTANCE_NOTE = (
    "The mean squared distance between embeddings of one group. It depends on their scale, which "
    "its ratio to the distance between groups does not."
)


def _locate_cell(record: PublishedRecord) -> CellLocation:
    method = record["method"].replace("g_fame_pp", "gfame")
    decoder = {"": "gcn", "none": "head"}.get(record["model"], record["model"])
    metric = f"test_{record['metric']}"
    run_filter: dict[str, Scalar] = {
        **_SHALLOW_METHOD_FILTERS.get(method, make_link_filter(method, decoder))
    }
    labels = {"Decoder": get_display_name(decoder), "Method": get_display_name(method)}
    if record["table"] == "1":
        metric = record["metric"]
    elif record["table"] == "4":
        model, encoder = (method, "shallow") if method in _FAIR_GNNS else ("mlp", method)
        run_filter, labels = (
            {"model": model, "encoder": encoder},
            {"Method": get_display_name(method)},
        )
        metric = metric.replace("delta_eo", "delta_eo_pos")
    elif record["table"] == "9":
        run_filter |= {
            f"decoder.{key}": int(record[key]) for key in ("hidden", "layers")
        } | SCALE_SETTINGS
        labels = {"Width × layers": f"{record['hidden']} × {record['layers']}", **labels}
    default_reason = _POKEC_REASON if record["dataset"].startswith("pokec") else ""
    return CellLocation(
        record["dataset"],
        labels,
        run_filter,
        metric,
        _INCOMPARABLE_REASONS.get(record["table"], default_reason),
    )


_build_table = partial(build_published_table, "fairtag", _locate_cell)


def _build_distance_table() -> TableSpec:
    """Return Table 1, with the distance ratio replacing the paper's derived percentages."""
    table = _build_table(
        1, "Embedding distances within groups", "fairtag_main", notes=[_DISTANCE_NOTE]
    )
    columns = {get_heading(metric): metric for metric in ("intra_distance", "distance_ratio")}
    return replace(table, rows=[replace(row, metrics=columns) for row in table.rows])


def _build_checkpoint_figure(
    name: str, symbol: str, key: str, values: Sequence[float]
) -> FigureSpec:
    return FigureSpec(
        name=f"Figure {name}",
        title=f"ANPO by {symbol}: the link head on validation pairs",
        space="fairtag_ablation",
        datasets=ABLATION_DATASETS,
        kind="curves",
        label_headings=(symbol, "Checkpoint"),
        rows=[
            RowSpec(
                (f"{symbol} = {value:g}", str(checkpoint_index)),
                {**make_link_filter("fairtag"), key: value},
                {
                    f"Validation {get_heading(metric)}": f"anpo_val_{metric}_{checkpoint_index}"
                    for metric in _MAIN_METRICS
                },
            )
            for value in values
            for checkpoint_index in range(ANPO_CHECKPOINT_COUNT)
        ],
        notes=["The paper's caption swaps β and λ; the values here follow its Table 12."],
    )


PAPER = Paper(
    name="fairtag",
    title="FairTAG: fair language-model embeddings for link prediction",
    citation="Ruilin Luo, Tianle Gu, Lin Wang, Yunfeng Zhou, Songtao Jiang, Lei Wang and Yujiu "
    "Yang, Fair Text-Attributed Graph Representation Learning.",
    caveats=[
        "The paper does not say which hyperparameters its search chose. The tables hold "
        "ray_fair's defaults; fairtag_search covers the paper's search space (Table 12).",
        "A perfect predictor has a ΔDP_m near 63 on Cora, and a constant one has 0. Read every gap "
        "beside its AUC.",
    ],
    spaces=(
        "fairtag_main",
        "fairtag_decoders",
        "fairtag_ablation",
        "fairtag_scale",
        "fairtag_backbones",
        "fairtag_transfer",
    ),
    dataset_table=build_dataset_table("fairtag", 5),
    tables=[
        _build_distance_table(),
        _build_table(2, "Link prediction by encoder", "fairtag_main"),
        _build_table(3, "FairTAG against the decoder-side methods", "fairtag_decoders"),
        _build_table(
            4,
            "Node classification on the embeddings",
            "fairtag_transfer",
            notes=["ΔEO is the true-positive-rate gap."],
        ),
        _build_table(6, "Table 2 on Pokec-z", "fairtag_main", includes_other_datasets=False),
        _build_table(7, "Table 3 on Pokec-z", "fairtag_decoders", includes_other_datasets=False),
        _build_table(8, "FairTAG without each of its stages", "fairtag_ablation"),
        _build_table(9, "Wider and deeper decoders", "fairtag_scale"),
        _build_table(
            10, "The encoders on sentence-t5-large", "fairtag_backbones", settings=T5_SETTINGS
        ),
        _build_table(11, "FairTAG with and without the GCN", "fairtag_ablation"),
    ],
    figures=[
        FigureSpec(
            name="Figure 1a-c",
            title="AUC against the parity gap, by encoder",
            space="fairtag_main",
            datasets=DATASETS,
            kind="scatter",
            label_headings=["Encoder"],
            rows=[
                RowSpec(
                    (get_display_name(encoder),),
                    make_link_filter(encoder),
                    get_test_columns("dp_m", "auc"),
                )
                for encoder in ("shallow", "vanilla", "glem", "simteg", "fairtag")
            ],
        ),
        FigureSpec(
            name="Figure 1d",
            title="Training pairs within and between groups",
            space="fairtag_main",
            datasets=DATASETS,
            kind="points",
            label_headings=["Kind"],
            rows=[
                RowSpec(
                    (f"{label} {kind}",),
                    make_link_filter("shallow"),
                    {"Pairs": f"pairs_{label}_{kind}"},
                )
                for label in ("positive", "negative")
                for kind in ("intra", "inter")
            ],
        ),
        FigureSpec(
            name="Figure 3",
            title="FairTAG combined with edge dropping",
            space="fairtag_decoders",
            datasets=DATASETS,
            kind="points",
            label_headings=("Encoder", "Edges"),
            rows=[
                RowSpec(
                    (get_display_name(encoder), get_display_name(edges)),
                    make_link_filter(encoder, edges=edges),
                    get_test_columns("auc", "dp_m"),
                )
                for encoder in ("shallow", "fairtag")
                for edges in ("all", "fairdrop", "dropedge")
            ],
        ),
        FigureSpec(
            name="Figure 4",
            title="FSED's γ",
            space="fairtag_ablation",
            datasets=ABLATION_DATASETS,
            kind="lines",
            label_headings=["γ"],
            rows=[
                RowSpec(
                    (f"{gamma:g}",),
                    {**make_link_filter("fairtag"), "encoder.gamma": gamma},
                    get_test_columns(*_MAIN_METRICS),
                )
                for gamma in GAMMAS
            ],
        ),
        _build_checkpoint_figure("5a", "β", "encoder.beta", ANPO_STEPS["encoder.beta"]),
        _build_checkpoint_figure("5b", "λ", "encoder.lambda", ANPO_STEPS["encoder.lambda"]),
    ],
    claims=CLAIMS,
)
