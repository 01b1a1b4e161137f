import re
import subprocess

import pandas as pd
import pytest

from ray_fair.cli.listing import format_key_reference
from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_tutorial_produces_latex_table(cluster, paths, tmp_path):
    for language, code in CODE_BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if language == "sh":
            subprocess.run(["bash", "-ec", code], cwd=tmp_path, check=True)
        else:
            (tmp_path / code.split()[1]).write_text(code)
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert runs["status"].tolist() == ["finished"] * 60
    assert runs.groupby("model")["test_accuracy"].mean().min() > 0.7
    tables = "".join(path.read_text() for path in tmp_path.glob("report/tables/*.tex"))
    assert "MyGNN" in tables


def test_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == format_key_reference(), "run `make docs/keys.md`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = CODE_BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
