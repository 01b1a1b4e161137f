"""The parameters, keys and validation of user-defined methods."""

import pickle
import shutil
import subprocess
import sys

import pytest

from ray_fair.core.errors import InputError
from ray_fair.spaces.space import load_space
from tests.node.factories import GCN_VALUES
from tests.plugins.runner import (
    ATTACK,
    LOOP_MODEL,
    NET_SOURCE,
    NETWORK_DECODER,
    PACKAGE_MODEL,
    PYG_MODEL,
    SHORT_TRAINING,
    PluginRunner,
    get_scores,
)

MESSAGE_PASSING_SOURCE = """
from torch_geometric.nn import MessagePassing
from parts.scale import SCALE

class Net(MessagePassing):
    def __init__(self, in_channels, out_channels):
        super().__init__("mean")
        self.linear = torch.nn.Linear(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.linear(x))

    def message(self, x_j):
        return SCALE * x_j
"""


def test_code_edit_changes_only_dependent_keys(write_module):
    runner = PluginRunner()
    write_module("SCALE = 1", file="parts/scale.py")
    values = {"model": write_module(MESSAGE_PASSING_SOURCE), **SHORT_TRAINING, **ATTACK}
    first = runner.plan(values)
    write_module("SCALE = 2", file="parts/scale.py")
    second = runner.plan(values)
    write_module(MESSAGE_PASSING_SOURCE.replace("mean", "max"))
    third = runner.plan(values)
    plans = first, second, third
    assert len({plan.key for plan in plans}) == 3
    assert len({plan.parents["attack"].key for plan in plans}) == 1
    assert len({runner.train([plan])[0].curves["train_loss"][0] for plan in plans}) == 3


def test_attack_edit_changes_attack_and_run_keys(write_module):
    first, second = (
        PluginRunner().plan(
            GCN_VALUES | {"attack": write_module(f"edit = lambda task: Edit(added={pair})", "edit")}
        )
        for pair in ([[0, 1]], [[0, 2]])
    )
    assert first.parents["attack"].key != second.parents["attack"].key
    assert first.key != second.key


def test_key_ignores_path_bom_and_line_endings(write_module, tmp_path):
    key = PluginRunner().plan({"model": write_module(NET_SOURCE)}).key
    moved = tmp_path / "other directory" / "renamed.py"
    moved.parent.mkdir()
    moved.write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "method.py").read_bytes().replace(b"\n", b"\r\n")
    )
    assert PluginRunner().plan({"model": f"{moved}:Net"}).key == key


def test_plan_runs_in_process_without_source_files(write_module, tmp_path):
    write_module("SCALE = 1", file="code/parts/scale.py")
    runner = PluginRunner()
    plan = runner.plan(
        {"model": write_module(MESSAGE_PASSING_SOURCE, file="code/method.py"), **SHORT_TRAINING}
    )
    shutil.rmtree(tmp_path / "code")
    script = """
import pickle, sys
from tests.plugins.runner import PluginRunner, get_scores
print(get_scores(PluginRunner().train([pickle.load(sys.stdin.buffer)])[0]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(plan))
    assert output.decode().strip() == str(get_scores(runner.train([plan])[0]))


def test_module_keywords_exclude_trainer_parameters(write_module):
    code = """
    from torch_geometric.nn import SGConv
    def Net(in_channels, out_channels, K: int = 1, act=torch.relu, **others):
        return SGConv(in_channels, out_channels, K, **others)
    """
    values = {"model": write_module(code), "model.K": 3, "model.bias": False, **SHORT_TRAINING}
    settings = PluginRunner().plan(values).settings
    assert settings["model"].keywords == {"K": 3, "bias": False}
    assert (settings["params"].epochs, settings["params"].lr) == (6, 0.03)


def test_accepts_annotations_with_undefined_names(write_module):
    code = NET_SOURCE.replace("cached=False", "cached: bool = False, act: Absent | None = None")
    values = {"model": write_module(code.replace("self, x,", "self, x: Absent,")), **SHORT_TRAINING}
    runner = PluginRunner()
    assert "test_accuracy" in get_scores(runner.train([runner.plan(values)])[0])
    with pytest.raises(InputError, match=r"model\.cached"):
        runner.plan(values | {"model.cached": "often"})


def test_space_resolves_relative_files_and_class_conditions(write_module, write_space):
    write_module(NET_SOURCE)
    keys = {"model": ["gcn", "method.py:Net"], "model.cached@net": True}
    gcn, custom = load_space(write_space(keys)).cells
    assert ("model.cached" in gcn, "model.hidden" in gcn) == (False, True)
    assert (custom["model.cached"], "model.hidden" in custom) == ((True,), False)
    assert len(load_space(write_space(keys), overrides={"model": "gcn"}).cells) == 1


def test_rejects_duplicate_method_names(write_module, write_space):
    with pytest.raises(InputError, match="Rename one of them"):
        load_space(
            write_space(
                {"model": [write_module(NET_SOURCE), write_module(NET_SOURCE, file="other.py")]}
            )
        )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "absent.py:Net"}, "there is no file"),
        ({"model": "absent.py"}, "Write FILE.py:NAME"),
        ({"model": "absent_package:Net"}, "no package absent_package"),
        ({"model": "torch_geometric.absent:Net"}, "No module named"),
        ({"model": PYG_MODEL["model"].replace("MyGNN", "MyGCN")}, "Did you mean MyGNN?"),
        ({"model": ATTACK["attack"], "attack": PYG_MODEL["model"]}, "it must take task"),
        (PYG_MODEL | {"model.hiden": 3}, "Did you mean model.hidden?"),
        (PYG_MODEL | {"model.layers": 3}, "model.layers is not a parameter"),
        (PYG_MODEL | {"model.hidden": "wide"}, "model.hidden: 'wide' is not valid"),
        (LOOP_MODEL | {"model.patience": 3}, "model.patience is not a parameter"),
        ({"model": PACKAGE_MODEL["model"], "model.num_layers": 2}, "Set model.hidden_channels"),
        (PACKAGE_MODEL | {"model.num_layer": 2}, "model.num_layer is not a parameter"),
        (PACKAGE_MODEL | {"model.colour": 2}, "unexpected keyword argument 'colour'"),
        (NETWORK_DECODER | {"decoder.edges": "dropedge"}, "needs a train_on"),
    ],
)
def test_reports_invalid_method_in_one_message_before_training(cli, paths, values, message):
    settings = [f"--set={key}={value}" for key, value in values.items()]
    result = cli("run", "--set=dataset=synthetic_text", *settings)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not list(paths.home.glob("store/runs/*"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Net(:", r"method.py, line 4: invalid syntax"),
        ("import absent_package", r"method.py, line 4: ModuleNotFoundError"),
        ("raise SystemExit(3)", r"method.py, line 4: SystemExit"),
        ("Net = lambda width: 1", "must take in_channels and out_channels, or else task"),
        ("Net = lambda in_channels, out_channels: 1", "returned int. It must return Module"),
        (NET_SOURCE.replace("x, edge_index):", "data):"), r"called as forward\(x, edge_index\)"),
    ],
)
def test_rejects_invalid_file_during_planning(write_module, code, message):
    with pytest.raises(InputError, match=message):
        PluginRunner().plan({"model": write_module(code)})
