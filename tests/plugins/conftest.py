from textwrap import dedent

import pytest

_IMPORTS = """\
import numpy as np, torch
from torch_geometric.nn import GCNConv
from ray_fair.own import *
"""


@pytest.fixture
def write_module(tmp_path):
    """A function that writes `code` below three lines of imports, and returns `FILE.py:NAME`."""

    def write_code(code, name="Net", file="method.py"):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_IMPORTS + dedent(code))
        return f"{path}:{name}"

    return write_code
