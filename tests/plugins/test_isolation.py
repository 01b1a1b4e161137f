"""User code affects neither other runs nor the calling process."""

import json
import os
import random
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import ray_fair
from ray_fair.core.errors import RunError
from ray_fair.plugins.process_state import ProcessSnapshot
from tests.plugins.runner import NET_SOURCE, PluginRunner, get_scores

DATASET = {"dataset": "synthetic_social", "dataset.nodes": 100, "dataset.features": 8}
BUILTIN_RUN = DATASET | {"model": "gcn", "model.epochs": 3, "model.hidden": 8}
FUNCTION_SOURCE = """\
import os, random, sys, time, warnings
{import_statement}
def train_model(task, seed):
    {run_statement}
    return Fit(logits=lambda graph, nodes: torch.zeros(len(nodes), 2, device="cpu"), epoch=0)
"""
GLOBAL_CHANGES = [
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
    "torch.set_num_threads(3)",
    "torch.use_deterministic_algorithms(True)",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.benchmark = True",
    "torch.set_grad_enabled(False)",
    "torch.set_flush_denormal(True)",
    "torch.autocast('cpu').__enter__()",
    "torch.manual_seed(5); np.random.seed(5); random.seed(5)",
    "torch.nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 0)",
    "torch.nn.functional.relu = torch.tanh",
    "torch.Tensor.relu = torch.Tensor.tanh",
    "np.seterr(all='raise')",
    "os.chdir('/')",
    "os.environ['METHOD_VARIABLE'] = '1'",
    "sys.path.insert(0, '/absent')",
    "warnings.simplefilter('error')",
]


def get_global_state():
    x = torch.tensor([[-1.0, 2.0]])
    return [
        *(x.dtype, x.device, (x @ x.T).dtype, x.relu().tolist(), torch.nn.ReLU()(x).tolist()),
        *(torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        *(torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
        *(torch.backends.cudnn.benchmark, sys.float_info.min / 2, random.getstate()),
        *(np.geterr(), np.random.get_state()[1].tolist(), Path.cwd(), dict(os.environ)),
        *(list(sys.path), list(warnings.filters), os._exit),
    ]


@pytest.fixture
def write_function(write_module):
    """A function that writes a model with `import_statement` on line 5, `run_statement` on 7."""

    def write_statements(import_statement="", run_statement="pass"):
        code = FUNCTION_SOURCE.format(
            import_statement=import_statement, run_statement=run_statement
        )
        return {"model": write_module(code, "train_model")}

    return write_statements


@pytest.mark.parametrize("location", ["import_statement", "run_statement"])
@pytest.mark.parametrize("statement", GLOBAL_CHANGES)
def test_global_state_is_restored(write_function, statement, location):
    runner = PluginRunner()
    expected = get_global_state()
    assert runner.run(write_function(**{location: statement})).error is None
    assert get_global_state() == expected


def test_global_state_is_restored_after_exception(write_function):
    runner = PluginRunner()
    expected = get_global_state()
    with pytest.raises(RunError, match="ZeroDivisionError"):
        runner.run(write_function(run_statement="; ".join([*GLOBAL_CHANGES[:4], "1 / 0"])))
    assert get_global_state() == expected


def test_snapshot_detects_global_module_hook():
    snapshot = ProcessSnapshot()
    assert not snapshot.find_changes()
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert snapshot.find_changes()


def test_settings_from_import_apply_to_the_method(write_function):
    statements = "torch.set_num_threads(3)", "assert torch.get_num_threads() == 3"
    assert PluginRunner().run(write_function(*statements)).error is None


def test_module_variables_do_not_persist_between_runs(write_module):
    code = NET_SOURCE.replace("return self", "return rng.random() * self")
    values = {"model": write_module(f"rng = np.random.default_rng(0){code}"), "model.epochs": 3}
    runner = PluginRunner()
    training = runner.plan(values)
    assert runner.train([training])[0].curves == runner.train([training])[0].curves


@pytest.mark.parametrize("key", ["model", "decoder"])
def test_feature_mutation_does_not_affect_other_runs(write_module, key):
    runner, builtin = PluginRunner(), {key: "gcn", f"{key}.epochs": 3}
    expected = get_scores(runner.run(builtin))
    method = write_module(NET_SOURCE.replace("self.conv(x,", "self.conv(x.zero_().clone(),"))
    runner.run(builtin | {key: method})
    assert get_scores(runner.run(builtin)) == expected


def test_run_ignores_and_restores_caller_settings(paths):
    expected = ray_fair.run(BUILTIN_RUN)
    thread_count = torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(3)
    try:
        with torch.no_grad():
            assert ray_fair.run(BUILTIN_RUN, retrain=True) == expected
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 3)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize(("options", "thread_count"), [({}, 1), ({"resources.cpus": 2}, 2)])
def test_run_uses_resources_cpus_threads(paths, write_function, options, thread_count):
    model = write_function(run_statement=f"assert torch.get_num_threads() == {thread_count}")
    assert "test_accuracy" in ray_fair.run(DATASET | model | options)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("sys.exit()", "SystemExit: the code called exit(None)"),
        ("os._exit(0)", "SystemExit: the code called exit(0)"),
        ("torch.ones(2) @ torch.ones(3)", "RuntimeError: inconsistent tensor size"),
        ("time.sleep(600)", "RunTimeout: The run exceeded resources.timeout=1 seconds"),
    ],
)
def test_failure_reports_line_and_command(
    local_sweep, cli, write_function, tmp_path, statement, message
):
    code = f"if seed == 2: {statement}"
    timeout_seconds = 1 if "timeout" in message else 600
    values = DATASET | write_function(run_statement=code) | {"resources.timeout": timeout_seconds}
    space = tmp_path / "study.yaml"
    space.write_text(json.dumps({"seeds": "1-2", "space": values}))
    expected = f"{tmp_path}/method.py, line 7: {message}"
    sweep = cli("sweep", space)
    assert sweep.status == 1
    assert "Trained 1 of 2 runs; 1 failed." in sweep.err
    assert expected in sweep.err

    _, *command = shlex.split(sweep.err.partition("To repeat it: ")[2].splitlines()[0])
    repeated = cli(*command)
    assert (repeated.status, repeated.out) == (1, "")
    assert expected in repeated.err
    assert "Traceback" not in repeated.err


def test_run_raises_run_error_with_cause(paths, write_function):
    with pytest.raises(ray_fair.RunError, match=r"method\.py, line 7: KeyError") as caught:
        ray_fair.run(DATASET | write_function(run_statement="dict()['absent']"))
    assert isinstance(caught.value.__cause__, KeyError)


def test_timeout_interrupts_attack_that_catches_exceptions(paths, write_module):
    code = """
    import contextlib, time
    def sleep_in_loop(task):
        while True:
            with contextlib.suppress(Exception):
                time.sleep(1)
    """
    values = BUILTIN_RUN | {"attack": write_module(code, "sleep_in_loop"), "resources.timeout": 1}
    with pytest.raises(RunError, match=r"line 9: RunTimeout: .*resources\.timeout=1 "):
        ray_fair.run(values)
