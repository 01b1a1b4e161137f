import csv
import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from ray_fair.core.errors import InputError
from ray_fair.report.contents import Report
from ray_fair.report.render.formats import escape_latex
from ray_fair.report.writer import write_report
from tests.report.factories import make_frame, make_rows, make_run_rows, make_sweep_rows

NAMES = ["<b>a_b & 5%</b>", "=1+1", "$x^2$ | \\relax #{", "[1] 数", "'quoted", "NA"]
POINT = {"dataset": "german", "model": "gcn"}


def make_user_runs():
    values = json.loads(make_run_rows(POINT)[0]["settings"])
    failure = {"status": ["failed", "finished"], "error": ["=cmd <script>", None]}
    return [
        make_rows(values | {"model": name}, [1, 2], "=a<b>_&", **failure if name == "NA" else {})
        for name in NAMES
    ]


@pytest.fixture(scope="module")
def report():
    papers = (
        make_sweep_rows("nifa_ablation", "cpu"),
        make_sweep_rows("fairtag_scale", "cpu", [1, 2, 3]),
    )
    return Report(make_frame(*make_user_runs(), *papers), ui="http://127.0.0.1:5000")


@pytest.fixture(scope="module")
def output_directory(report, tmp_path_factory):
    return write_report(report, tmp_path_factory.mktemp("report")).parent


def test_page_is_self_contained_and_has_no_broken_links(output_directory):
    page = (output_directory / "index.html").read_text()
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)"', page))
    links = set(re.findall(r'href="([^"]*)"', page)) - {"data:,"}
    assert {link[1:] for link in links if link[0] == "#"} <= set(re.findall(r'id="([^"]*)"', page))
    files = {str(path.relative_to(output_directory)) for path in output_directory.glob("*/*")}
    assert files == {link for link in links if not link.startswith(("#", "http://127.0.0.1:5000"))}
    assert {"figures/nifa-figure-2.png", "figures/nifa-figure-2.pdf"} <= files
    assert {f"tables/fairtag-table-9.{suffix}" for suffix in ("md", "csv", "tex")} <= files


def test_names_are_escaped_in_every_format(output_directory):
    page = (output_directory / "index.html").read_text()
    assert "&lt;b&gt;a_b &amp; 5%&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "<script>" not in page
    table_path = output_directory / "tables" / "space-a-b"
    assert r"\ensuremath{<}b\ensuremath{>}a\_b \& 5\%" in table_path.with_suffix(".tex").read_text()
    assert r"\<b\>a\_b \& 5%\</b\>" in table_path.with_suffix(".md").read_text()
    with table_path.with_suffix(".csv").open() as file:
        assert {"'=1+1", NAMES[0]} <= {row["model"] for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\\input{x}\n$a^b$", r"{\textbackslash}input\{x\} \$a{\textasciicircum}b\$"),
        ("[1] a|b --set *", r"{[}1] a{\textbar}b -{}-set {*}"),
        ("ΔSP ± é", r"\ensuremath{\Delta}SP \ensuremath{\pm} \'e"),
        ("数Жþ\x01\x7f", "(U+6570)(U+0416)(U+00FE)(U+0001)(U+007F)"),
    ],
)
def test_escapes_latex_characters(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_document_compiles(output_directory, tmp_path):
    command = ["pdflatex", "-interaction=nonstopmode", f"-output-directory={tmp_path}", "all.tex"]
    process = subprocess.run(
        command, cwd=output_directory / "tables", capture_output=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:]


def test_snapshot_round_trip_preserves_report(report, tmp_path):
    report.save(tmp_path / "results.csv")
    saved = Report.load(file=tmp_path / "results.csv")
    assert saved.spaces == report.spaces
    assert not re.search(r'(^|,)"?=', (tmp_path / "results.csv").read_text(), re.MULTILINE)
    for get_table in (
        lambda source: source.study("nifa").tables["Table 4"],
        lambda source: source.study("fairtag").claims["Claim 12"],
        lambda source: source.sweeps("=a<b>_&")[0].table,
    ):
        pd.testing.assert_frame_equal(get_table(saved).frame, get_table(report).frame, atol=1e-6)
        assert get_table(saved).notes == get_table(report).notes
    assert Report.load("nifa_ablation", file=tmp_path / "results.csv").displayed_papers == ["nifa"]
    with pytest.raises(InputError, match="Did you mean nifa_ablation"):
        Report.load("nifa_ablatoin", file=tmp_path / "results.csv")


@pytest.mark.parametrize("content", [None, b"", b"a,b\n1,2\n", b"\xff\xfe\x00"])
def test_rejects_missing_or_invalid_snapshot(tmp_path, content):
    if content is not None:
        (tmp_path / "other.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"other\.csv"):
        Report.load(file=tmp_path / "other.csv")


def test_overwrites_only_generated_files(output_directory, tmp_path):
    copied_directory = shutil.copytree(output_directory, tmp_path / "copied_directory")
    (copied_directory / "figures" / "user.png").touch()
    write_report(Report(make_frame(make_run_rows(POINT, "small")), ["small"]), copied_directory)
    assert [path.name for path in (copied_directory / "figures").iterdir()] == ["user.png"]
    (copied_directory / "index.html").write_text("My own page")
    with pytest.raises(InputError, match="not from ray_fair"):
        write_report(Report(make_frame(make_run_rows(POINT))), copied_directory)


def test_rejects_overwriting_user_file(tmp_path):
    report, user_file = (
        Report(make_frame(make_run_rows(POINT, "small")), ["small"]),
        tmp_path / "tables" / "all.tex",
    )
    user_file.parent.mkdir()
    user_file.write_text("user_file")
    for overwrite in (lambda: write_report(report, tmp_path), lambda: report.save(user_file)):
        with pytest.raises(InputError, match="would be lost"):
            overwrite()
    assert (user_file.read_text(), list(tmp_path.iterdir())) == ("user_file", [user_file.parent])
    for _ in range(2):
        report.save(tmp_path / "results.csv")


def test_pareto_front_uses_validation_metrics():
    def make_runs(lr, accuracy, gap, **extra_columns):
        columns = {"val_accuracy": accuracy, "val_delta_sp": gap, "split": 1, **extra_columns}
        return make_run_rows(POINT | {"model.lr": lr}, "own", **columns)

    runs = [
        make_runs(0.1, 0.9, 0.2),
        make_runs(0.2, 0.8, 0.1),
        make_runs(0.3, 0.5, 0, collapsed=True),
    ]
    runs.append(make_runs(0.4, 0.7, 0.3, test_accuracy=1.0, test_delta_sp=0.0))
    (sweep_report,) = Report(make_frame(*runs)).sweeps("own")
    assert list(sweep_report.means["on_front"]) == [True, True, False, False]
    (across_splits,) = Report(make_frame(*runs).assign(split=lambda runs: runs["seed"])).sweeps(
        "own"
    )
    assert not across_splits.means["on_front"].any()
    assert set(sweep_report.table.frame["protocol"]) == {"strict"}


def test_report_imports_no_torch_and_parser_imports_no_numpy(tmp_path):
    script = f"""
import sys
from ray_fair.cli import main
from ray_fair.cli.parser import build_parser
build_parser()
assert not {{"numpy", "pandas", "matplotlib"}} & set(sys.modules)
assert main(["report", "--from", "absent.csv", "--out", {str(tmp_path)!r}]) == 2
import ray_fair.tracking.distinct
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_last_snapshot_provides_all_seeds_of_configuration(tmp_path):
    ablation_rows = make_sweep_rows("nifa_ablation", dataset="dblp")
    baseline_rows = make_sweep_rows("nifa_baselines", seeds=[1, 2, 3], dataset="dblp")
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for runs, path in zip((ablation_rows, baseline_rows), paths, strict=True):
        Report(make_frame(runs)).save(path)
    runs = Report.load(file=paths).runs
    attacks = runs["settings"].str.extract(r'"attack":"(\w+)"')[0]
    seed_counts = attacks.value_counts().to_dict()
    assert seed_counts == {
        **dict.fromkeys(["nifa_u", "nifa_h", "nifa_i"], 10),
        **dict.fromkeys(["none", "fagnn", "fate", "gfair", "nifa"], 3),
    }
    assert runs["configuration"].nunique() == 8
