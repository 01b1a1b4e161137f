import json
import shlex

import numpy as np
import pytest
from scipy import stats

from ray_fair.cli.parser import build_parser, parse_overrides
from ray_fair.report import statistics
from ray_fair.report.contents import PAPERS, Report
from ray_fair.report.papers.paper import load_published_records
from tests.report.factories import make_frame, make_rows, make_run_rows, make_sweep_rows

CLEAN = {"dataset": "dblp", "model": "gcn", "protocol": "paper"}
ATTACKED = {**CLEAN, "attack": "nifa"}
GAT = {**CLEAN, "model": "gat"}
JITTER = np.array([-0.002, -0.001, 0, 0.001, 0.002])


def build_table(runs, name="Table 12", paper="nifa"):
    return Report(make_frame(*runs)).study(paper).tables[name]


def get_filled_cells(runs, name="Table 12", metric="test_accuracy", paper="nifa"):
    cells = build_table(runs, name, paper).frame
    return cells[(cells["runs"] > 0) & (cells["metric"] == metric)]


def make_accuracy_columns(mean, **columns):
    return {"test_accuracy": list(mean + JITTER), **columns}


@pytest.fixture(scope="module")
def accuracy():
    """The published accuracy of the clean GCN in Table 12."""
    cell = get_filled_cells([make_run_rows(CLEAN)]).iloc[0]
    return cell["published_mean"] / 100


@pytest.mark.parametrize("name", PAPERS)
def test_paper_spaces_cover_every_table_figure_and_claim(name):
    paper = PAPERS[name]
    study = Report(
        make_frame(*(make_sweep_rows(space, seeds=[1]) for space in paper.spaces))
    ).study(name)
    for spec in (*paper.tables, *paper.figures, *paper.claims):
        assert spec.space in paper.spaces
        groups = [
            group for group in study.index.find_groups(spec) if group.dataset in spec.datasets
        ]
        assert len(groups) == len(spec.datasets), spec.name
        for group in groups:
            assert group.has_paper_settings, spec.name
            assert all(match and spec.space in match.sample.spaces for match in group.matches), (
                spec.name
            )


@pytest.mark.parametrize("name", PAPERS)
def test_every_published_value_is_displayed(name):
    paper = PAPERS[name]
    displayed = {
        (spec.name, value.mean)
        for spec in paper.tables
        for row in spec.rows
        for value in row.published.values()
    }
    # These repeat the reproduction's values from Tables 4 and 5.
    duplicated_tables = {("10", "reproduction"): "4", ("11", "reproduction"): "5"}
    for record in load_published_records(name):
        number = duplicated_tables.get((record["table"], record["source"]), record["table"])
        if record["mean"] and f"Table {number}" != paper.dataset_table.name:
            assert (f"Table {number}", float(record["mean"])) in displayed, record


@pytest.mark.parametrize(
    ("offset", "verdict"), [(0, "agrees"), (0.01, "undecided"), (-0.03, "differs")]
)
def test_verdict_compares_interval_with_margin(accuracy, offset, verdict):
    cell = get_filled_cells(
        [make_run_rows(CLEAN, **make_accuracy_columns(accuracy + offset))]
    ).iloc[0]
    assert cell["verdict"] == verdict
    assert cell["mean"] == pytest.approx(100 * (accuracy + offset))
    assert cell["std"] == pytest.approx(100 * JITTER.std())


def test_interval_equals_scipy_welch_interval():
    values, published = np.array([3.0, 5, 4, 9]), np.array([1.0, 2, 2, 3, 1])
    actual = statistics.estimate_difference(
        values, published.mean(), published.std(), len(published)
    )
    expected = stats.ttest_ind(values, published, equal_var=False).confidence_interval()
    assert actual.interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        ({"protocol": "strict"}, "Table 12", "paper protocol"),
        ({"model.epochs": 20}, "Table 12", "not the paper's settings"),
        ({"split_seed": 4}, "Table 12", "not the paper's settings"),
        ({"dataset.task": "areas"}, "Table 12", "not the paper's settings"),
        ({}, "Table 4", "NIFA's copy of DBLP"),
    ],
)
def test_other_conditions_are_not_comparable(accuracy, change, name, reason):
    cell = get_filled_cells(
        [make_run_rows(CLEAN | change, **make_accuracy_columns(accuracy))], name
    ).iloc[0]
    assert cell["verdict"] == "not comparable"
    assert reason in cell["reasons"]


def test_small_models_reconstructions_and_suspect_values_are_not_compared():
    cora = {"dataset": "cora", "decoder": "gcn", "protocol": "paper"}
    points = [{"encoder": "glem"}, {"encoder": "simteg", "encoder.lm": "tiny"}]
    runs = [make_run_rows(cora | point, "fairtag_main") for point in points]
    assert (
        list(get_filled_cells(runs, "Table 2", "test_auc", "fairtag")["verdict"])
        == ["not comparable"] * 2
    )
    runs = [make_run_rows(cora | {"dataset": "pubmed", "encoder": "simteg"}, "fairtag_main")]
    assert (
        get_filled_cells(runs, "Table 2", "test_dp_s", "fairtag")["verdict"].item()
        == statistics.SUSPECT
    )


@pytest.mark.parametrize(
    ("columns", "expected_text"),
    [
        ({"status": ["failed"] + ["finished"] * 4}, "1 failed"),
        ({"collapsed": [True] + [False] * 4}, "1 collapsed"),
        ({"notes": ["degenerate: why"] + [None] * 4}, "1 without an eligible epoch"),
        ({"test_accuracy": [np.nan] + [0.959] * 4}, "(4 of 5)"),
        ({"seeds": [1, 2]}, "Seeds 1, 2"),
    ],
)
def test_invalid_runs_are_counted_and_make_the_cell_undecided(accuracy, columns, expected_text):
    table = build_table([make_run_rows(CLEAN, **make_accuracy_columns(accuracy, **columns))])
    assert table.frame["verdict"][0] == "undecided"
    assert expected_text in table._repr_html_()


def test_different_configurations_are_not_averaged():
    changes = [{}, {"protocol": "strict"}, {"model.lr": 0.01}, {"model.lr": 0.1}]
    runs = [make_run_rows(CLEAN | change, test_accuracy=i / 10) for i, change in enumerate(changes)]
    cells = get_filled_cells(runs)
    assert sorted(cells["mean"]) == pytest.approx([0, 10, 20, 30])
    assert set(cells["seeds"]) == {5}


def test_excludes_other_studied_values_other_spaces_and_outdated_runs():
    four_layer_runs = make_run_rows(CLEAN | {"model.layers": 4})
    other_space_runs = make_run_rows(ATTACKED | {"attack.k": 0.25}, "nifa_sensitivity")
    assert get_filled_cells(
        [four_layer_runs, other_space_runs, make_run_rows(CLEAN, replaced=True)]
    ).empty
    assert len(get_filled_cells([make_run_rows(ATTACKED, "single_runs")])) == 1


def test_clean_run_is_in_every_compatible_group():
    runs = [
        make_run_rows(CLEAN),
        make_run_rows(ATTACKED),
        make_run_rows(ATTACKED | {"attack.rounds": 2}),
    ]
    cells = get_filled_cells(runs)
    assert list(cells["Attack"]) == ["clean", "NIFA"] * 2
    assert list(cells["settings"].str.contains("attack.rounds=2")) == [False, False, True, True]


def test_fair_victims_show_the_true_positive_rate_gap():
    gaps = {"test_delta_eo": 0.1, "test_delta_eo_pos": 0.2}
    cells = build_table(
        [make_run_rows(CLEAN, **gaps), make_run_rows(CLEAN | {"model": "fairgnn"}, **gaps)]
    ).frame
    cells = cells[(cells["runs"] > 0) & cells["metric"].str.contains("eo")]
    assert dict(zip(cells["Victim"], cells["mean"], strict=True)) == {"GCN": 10, "FairGNN": 20}


@pytest.mark.parametrize("profile", [None, "cpu"])
def test_suggested_command_computes_the_missing_cells(profile):
    changes = {"dataset": "cora", "protocol": "paper", "decoder.dropout": 0.1}
    runs = make_sweep_rows(
        "fairtag_main", profile, [1], encoder="fairtag", decoder="gcn", **changes
    )
    first_section = build_table([runs], "Table 2", "fairtag").sections[0]
    arguments = build_parser().parse_args(shlex.split(first_section.command)[1:])
    additional_runs = make_sweep_rows(
        arguments.space, arguments.profile, [1], **parse_overrides(arguments)
    )
    updated_sections = build_table([runs, additional_runs], "Table 2", "fairtag").sections
    assert [section.command for section in updated_sections if section.verdict != "not run"] == [""]


def test_table_17_counts_the_settings_that_the_attack_improves():
    point = {"dataset": "pokec_z", "model": "fairvgnn"}
    metrics = {"test_accuracy": 0.7, "test_delta_sp": 0.1, "test_delta_eo_pos": 0.1}
    runs = []
    for eps, gap in ((1, 0.05), (0.1, 0.2)):
        runs.append(make_run_rows(point | {"model.eps": eps}, **metrics))
        attacked = point | {"model.eps": eps, "attack": "nifa"}
        runs.append(make_run_rows(attacked, **metrics | {"test_delta_sp": gap}))
    assert "in 1 of 2 settings" in build_table(runs, "Table 17").sections[0].notes[0]


def test_dataset_files_with_equal_names_get_distinct_labels():
    settings = json.loads(make_run_rows(CLEAN)[0]["settings"])
    labels = ["2019/graph.yaml", "2020/graph.yaml"]
    runs = [
        make_rows(settings | {"dataset": f"/data/{label}"}, [1], "nifa_main") for label in labels
    ]
    report = Report(make_frame(*runs))
    assert list(report.sweeps("nifa_main")[0].table.frame["dataset"].unique()) == labels
    headings = [section.heading for section in report.study("nifa").tables["Table 4"].sections]
    assert [heading.partition(",")[0] for heading in headings[:2]] == labels


def test_outdated_runs_are_only_counted():
    runs = [
        make_run_rows(CLEAN, "own", replaced=True),
        make_run_rows(ATTACKED, "own"),
        make_run_rows(GAT, "old", replaced=True),
    ]
    report = Report(make_frame(*runs))
    assert set(report.sweeps("own")[0].runs["attack"]) == {"nifa"}
    assert report.sweeps("old") == []
    assert list(report.inventory.frame["Outdated"]) == ["5", "5", "10"]
