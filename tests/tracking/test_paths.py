import random
import string

import pytest

from ray_fair.core.paths import get_distinct_labels, redact_credentials, redact_uri


@pytest.mark.parametrize(
    "uri",
    [
        "http://127.0.0.1:5000/mlflow",
        "http://[::1]:5000",
        "sqlite:////home/ann@lab/mlflow.db",
        "s3://bucket/study@2",
        "databricks",
        "/data/store",
    ],
)
def test_uri_without_credentials_is_unchanged(uri):
    assert redact_uri(uri) == uri
    assert redact_credentials(f"Cannot open {uri}.") == f"Cannot open {uri}."


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ann:{}@host:5432/runs",
        "postgresql://host/runs?user=ann&password={}",
        "https://host/#token={}",
        "mssql+pyodbc:///?odbc_connect=UID=ann;PWD={}",
    ],
)
def test_any_password_is_redacted(template):
    rng = random.Random(0)
    for _ in range(500):
        infix = "".join(rng.choices(string.punctuation + " ab", k=rng.randrange(5)))
        uri = template.format(f"SECRET{infix}SECRET")
        assert "SECRET" not in redact_uri(uri), uri
        assert "SECRET" not in redact_credentials(f"Cannot open {uri}: timeout", [uri]), uri


def test_only_colliding_paths_get_labels():
    expected = {
        "/data/2019/graph.yaml": "2019/graph.yaml",
        "/data/2020/v2/graph.yaml": "2020/v2/graph.yaml",
        "/code/a/model.py:Net": "Net (a/model.py)",
        "/code/b/model.py:Net": "Net (b/model.py)",
    }
    others = ["/data/other.yaml", "/data/other.yaml", "/code/a/model.py:Other", "gcn", 1, None]
    assert get_distinct_labels([*expected, *others]) == expected
