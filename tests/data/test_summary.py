from ray_fair.data.summary import summarize_dataset
from tests.data.factories import load_tables, make_random_tables, write_dataset


def test_counts_use_original_names(tmp_path):
    summary = summarize_dataset(load_tables(tmp_path))
    assert summary["classes"] == "denied: 1; granted: 2; unlabelled: 1"
    assert summary["groups"] == "Female: 2; Male: 2"
    assert summary["class homophily"].startswith("50.0%")
    assert summary["group homophily"].startswith("33.3%")
    assert "gives the label away" not in summary


def test_summarizes_dataset_without_labels(tmp_path):
    summary = summarize_dataset(load_tables(tmp_path, label=None, positive=None, drop="approved"))
    assert summary["classes"] == "unlabelled: 4"
    assert summary["class homophily"].startswith("undefined")


def test_data_command_reports_leak_that_run_rejects(tmp_path, cli):
    nodes, edges = make_random_tables()
    path = write_dataset(tmp_path, nodes.assign(paid=nodes.approved == "granted"), edges)
    data_output = cli("data", path)
    assert data_output.status == 0
    assert (
        "gives the label away: column paid, with a balanced accuracy of 100.0%" in data_output.out
    )
    run_output = cli("run", f"--set=dataset={path}", "--set=model=gcn")
    assert run_output.status == 2
    assert "column paid" in run_output.err
