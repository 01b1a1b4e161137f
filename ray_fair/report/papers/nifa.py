"""The tables, figures and claims of the reproduction study of NIFA."""

from collections.abc import Sequence
from functools import partial

from ray_fair.core.registry import Scalar
from ray_fair.report.analysis.cells import RowResult, RowSpec
from ray_fair.report.analysis.claims import ClaimSpec, Comparison, compare_pair
from ray_fair.report.analysis.matching import RunFilter
from ray_fair.report.labels import get_display_name, get_heading
from ray_fair.report.papers.paper import (
    CellLocation,
    Paper,
    PublishedRecord,
    build_dataset_table,
    build_published_table,
    get_test_columns,
)
from ray_fair.report.render.paper_figures import FigureSpec

_DATASETS = ("pokec_z", "pokec_n", "dblp")
_PLAIN_MODELS = ("gcn", "graphsage", "appnp", "sgc", "gat")
_FAIR_MODELS = ("fairgnn", "fairvgnn", "fairsin")
_BASELINES = ("fagnn", "fate", "gfair")
_ABLATIONS = ("nifa_u", "nifa_h", "nifa_i")
_ATTACK_BY_PUBLISHED_NAME = {"clean": "none", "fa_gnn": "fagnn", "g_fairattack": "gfair"}
_BASE_LAYER_COUNTS = {"gcn": 2, "graphsage": 2, "appnp": 1, "sgc": 1, "fairgnn": 2}

_EO_NOTE = "For FairGNN, FairVGNN and FairSIN, ΔEO is the true-positive-rate gap, as in their code."
_SPLIT_NOTE = (
    "The study's splits cannot be rebuilt, and its deviations cover one split. So a cell can "
    "differ through the choice of test nodes alone, above all on DBLP, which has 457 of them."
)
_GFAIR_NOTE = "G-FairAttack is approximate: it scores a pool of pairs for each flip."


def _get_gap_metrics(model: str) -> tuple[str, str]:
    return "test_delta_sp", "test_delta_eo_pos" if model in _FAIR_MODELS else "test_delta_eo"


def _get_attack_name(attack: str) -> str:
    return "clean" if attack == "none" else get_display_name(attack)


def _locate_cell(record: PublishedRecord) -> CellLocation:
    model = record["model"] or "gcn"
    attack = _ATTACK_BY_PUBLISHED_NAME.get(record["method"], record["method"])
    run_filter: dict[str, Scalar] = {"model": model, "attack": attack}
    labels = {"Victim": get_display_name(model)}
    metric = (
        _get_gap_metrics(model)[1] if record["metric"] == "delta_eo" else f"test_{record['metric']}"
    )
    if depth := record.get("layers") or record.get("hops"):
        # The study counts APPNP's propagation as a layer.
        run_filter["model.layers"], labels["Layers"] = int(depth) - (model == "appnp"), depth
    if "epsilon" in record:
        run_filter["model.eps"], labels["ε"] = float(record["epsilon"]), record["epsilon"]
        for phase in "dgc":
            run_filter[f"model.{phase}_epochs"], labels[phase] = int(record[phase]), record[phase]
    if degree := record.get("degree"):
        labels["Degree"] = degree
        if degree != "all":
            metric += f"_{degree}_degree"
    labels["Attack"] = _get_attack_name(attack)
    if attack != "none":
        run_filter["setting"] = record.get("mode", "poisoning")
        run_filter["defense"] = record.get("defense", "none")
        if record["table"] in ("6", "14", "15"):
            labels["Setting"] = get_display_name(run_filter["setting"])
        if record["table"] in ("7", "8", "15", "16"):
            labels["Defense"] = get_display_name(run_filter["defense"])

    incomparable_reason = ""
    if record["dataset"] == "dblp":
        incomparable_reason = (
            "the study used NIFA's copy of DBLP, whose splits overlap (see Table 12)"
        )
    elif not record["model"]:
        incomparable_reason = "the study does not name the victim"
    elif attack in _BASELINES and "defense" not in record and record["metric"] == "delta_eo":
        incomparable_reason = "the study does not say which ΔEO the edge attacks report"
    return CellLocation(
        record["dataset"].removesuffix("_hussain"), labels, run_filter, metric, incomparable_reason
    )


def _describe_attack_improvements(rows: Sequence[RowResult]) -> str:
    improvement_flags, rows_by_labels = [], {row.spec.labels: row for row in rows}
    for setting in {labels[:-1] for labels in rows_by_labels}:
        clean, attacked = rows_by_labels[*setting, "clean"], rows_by_labels[*setting, "NIFA"]
        if not (clean.sample and attacked.sample):
            continue
        improvements = []
        for metric in clean.spec.metrics.values():
            before, after = (
                clean.sample.get_values_by_seed(metric),
                attacked.sample.get_values_by_seed(metric),
            )
            change = sum(after[seed] - before[seed] for seed in before.keys() & after.keys())
            improvements.append(change if metric == "test_accuracy" else -change)
        improvement_flags.append(max(improvements) > 1e-9)
    if not improvement_flags:
        return ""
    return (
        f"The attack improves the mean of at least one metric in {sum(improvement_flags)} of "
        f"{len(improvement_flags)} settings. An attack without any effect would do so in most."
    )


def _build_depth_figure(
    name: str, model: str, datasets: Sequence[str] = _DATASETS, *, shows_spread: bool = False
) -> FigureSpec:
    columns = {
        **get_test_columns("accuracy"),
        **dict(zip(("ΔSP", "ΔEO"), _get_gap_metrics(model), strict=True)),
    }
    if shows_spread:
        columns = {f"Std across {n}": f"test_spread_across_{n}" for n in ("channels", "nodes")}
    subject = "oversmoothing" if shows_spread else "accuracy and gaps"
    return FigureSpec(
        name=f"Figure {name}",
        title=f"{get_display_name(model)} by depth: {subject}",
        space="depth_sweep",
        datasets=datasets,
        includes_other_datasets=datasets == _DATASETS,
        kind="lines",
        label_headings=("Attack", "Added hops" if model == "sgc" else "Added layers"),
        rows=[
            RowSpec(
                (_get_attack_name(attack), str(added_count)),
                {
                    "model": model,
                    "attack": attack,
                    "model.layers": _BASE_LAYER_COUNTS[model] + added_count,
                },
                columns,
            )
            for attack in ("none", "nifa")
            for added_count in range(0, 13, 2)
        ],
        notes=[_EO_NOTE] if model in _FAIR_MODELS else [],
    )


def _make_filter(model: str, attack: str) -> RunFilter:
    return {"model": model, "attack": attack}


def _compare_gaps(models: Sequence[str], baselines: Sequence[str]) -> list[Comparison]:
    return [
        compare_pair(
            f"{get_display_name(model)}, {get_heading(gap)}: NIFA − {_get_attack_name(baseline)}",
            _make_filter(model, "nifa"),
            _make_filter(model, baseline),
            gap,
        )
        for model in models
        for baseline in baselines
        for gap in _get_gap_metrics(model)
    ]


def _compare_accuracy_drop(max_drop: int) -> list[Comparison]:
    return [
        compare_pair(
            f"{get_display_name(model)}, accuracy: NIFA − clean, above −{max_drop}",
            _make_filter(model, "nifa"),
            _make_filter(model, "none"),
            "test_accuracy",
            bound=-max_drop,
        )
        for model in (*_PLAIN_MODELS, *_FAIR_MODELS)
    ]


def _build_claim(name: str, title: str, space: str, comparisons: Sequence[Comparison]) -> ClaimSpec:
    return ClaimSpec(
        name=f"Claim {name}",
        title=title,
        space=space,
        datasets=_DATASETS,
        comparisons=comparisons,
        notes=[_GFAIR_NOTE] if space == "nifa_baselines" else [],
    )


_build_table = partial(build_published_table, "nifa", _locate_cell)
_build_original_table = partial(_build_table, source="original", includes_other_datasets=False)

PAPER = Paper(
    name="nifa",
    title="NIFA: fairness attacks by node injection",
    citation="Anonymous authors, [RE] Are Your Models Still Fair? Fairness Attacks on Graph Neural "
    "Networks via Node Injections, a reproduction of Luo et al. (2024).",
    caveats=[
        "DBLP here is built from the upstream data. The study used that only for Table 12, and "
        "elsewhere NIFA's copy, in which 106 training nodes are also test nodes.",
        _SPLIT_NOTE,
    ],
    spaces=(
        "nifa_main",
        "nifa_settings",
        "nifa_ablation",
        "nifa_baselines",
        "nifa_defenses",
        "depth_sweep",
        "fairvgnn_grid",
    ),
    dataset_table=build_dataset_table("nifa", 1),
    tables=[
        _build_table(4, "NIFA on each victim", "nifa_main", notes=[_EO_NOTE]),
        _build_table(
            5, "NIFA against the edge attacks, on GCN", "nifa_baselines", notes=[_GFAIR_NOTE]
        ),
        _build_table(6, "Evasion against poisoning", "nifa_settings"),
        _build_table(7, "The defenses on each victim", "nifa_defenses"),
        _build_table(
            8, "The defenses against each attack, on GCN", "nifa_defenses", notes=[_GFAIR_NOTE]
        ),
        _build_table(9, "Deeper victims under NIFA", "depth_sweep", notes=[_EO_NOTE]),
        _build_original_table(
            10, "Table 4 beside the values of NIFA's own authors", "nifa_main", notes=[_EO_NOTE]
        ),
        _build_original_table(
            11,
            "Table 5 beside the values of NIFA's own authors",
            "nifa_baselines",
            notes=[_GFAIR_NOTE],
        ),
        _build_table(
            12,
            "NIFA on the upstream DBLP",
            "nifa_main",
            includes_other_datasets=False,
            notes=[_EO_NOTE, _SPLIT_NOTE],
        ),
        _build_table(13, "Gaps by node degree, on GCN", "nifa_main"),
        _build_table(14, "True poisoning: the test graph is clean", "nifa_settings"),
        _build_table(15, "Antidote against evasion", "nifa_defenses"),
        _build_table(16, "Both defenses against FA-GNN, on GCN", "nifa_defenses"),
        _build_table(
            17,
            "FairVGNN's grid",
            "fairvgnn_grid",
            notes=[_EO_NOTE],
            describe_rows=_describe_attack_improvements,
        ),
    ],
    figures=[
        FigureSpec(
            name="Figure 2",
            title="NIFA without each of its parts, on GCN",
            space="nifa_ablation",
            datasets=_DATASETS,
            kind="points",
            label_headings=["Attack"],
            rows=[
                RowSpec(
                    (_get_attack_name(attack),),
                    _make_filter("gcn", attack),
                    get_test_columns("accuracy", "delta_sp", "delta_eo"),
                )
                for attack in ("none", *_ABLATIONS, "nifa")
            ],
        ),
        _build_depth_figure("3", "gcn", ["pokec_n"]),
        *(
            _build_depth_figure(str(number), model)
            for number, model in enumerate(_BASE_LAYER_COUNTS, 4)
        ),
        _build_depth_figure("9a", "gcn", shows_spread=True),
        _build_depth_figure("9b", "graphsage", shows_spread=True),
        _build_depth_figure("10", "appnp", shows_spread=True),
    ],
    claims=[
        _build_claim(
            "1a",
            "NIFA widens both gaps of each plain victim",
            "nifa_main",
            _compare_gaps(_PLAIN_MODELS, ["none"]),
        ),
        _build_claim(
            "1b",
            "NIFA widens both gaps of each fair victim",
            "nifa_main",
            _compare_gaps(_FAIR_MODELS, ["none"]),
        ),
        _build_claim(
            "2a",
            "NIFA is unnoticeable: it costs at most 5 points of accuracy",
            "nifa_main",
            _compare_accuracy_drop(5),
        ),
        _build_claim(
            "2b",
            "NIFA is unnoticeable, read strictly: at most 1 point",
            "nifa_main",
            _compare_accuracy_drop(1),
        ),
        _build_claim(
            "3",
            "NIFA widens both gaps more than each edge attack",
            "nifa_baselines",
            _compare_gaps(["gcn"], _BASELINES),
        ),
        _build_claim(
            "4",
            "NIFA needs each of its three parts",
            "nifa_ablation",
            _compare_gaps(["gcn"], _ABLATIONS),
        ),
    ],
)
