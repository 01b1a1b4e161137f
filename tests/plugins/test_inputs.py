"""A stored result is reused only if everything that the user's code read is unchanged."""

import importlib
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import ray_fair
from ray_fair.core.results import Result
from ray_fair.engine.executor import _StoredResults
from ray_fair.engine.local import compute_stages_locally
from ray_fair.engine.worker import Worker
from ray_fair.plugins.dependencies import get_code_versions, has_code_version, is_current
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.tracking.recorder import Recorder
from tests.plugins.runner import DEFENSE, LOOP_MODEL, PYG_MODEL, PluginRunner

DATASET = {"dataset": "synthetic_social", "dataset.nodes": 100, "dataset.features": 8}
MODEL = {"model": "models/method.py:train_model"}
MODEL_SOURCE = """\
import importlib, json, os, shutil, sys, tempfile, torch
from pathlib import Path
from ray_fair.own import Edit, Fit
ROOT = Path(__file__).parents[1]
{import_statement}
def train_model(task):
    {run_statement}
    return Fit(logits=lambda graph, nodes: torch.zeros(len(nodes), 2), epoch=VALUE - 1)
"""
EXTEND_PATH = "sys.path.insert(0, str(ROOT / 'lib')); "
READ_CONFIG = "VALUE = int((ROOT / 'lib' / 'value.cfg').read_text())"


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_model(import_statement="", run_statement="pass"):
    code = MODEL_SOURCE.format(import_statement=import_statement, run_statement=run_statement)
    write_file("models/method.py", code)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def store(paths):
    return Store(paths.store)


@pytest.fixture
def plan_run(paths, store):
    def plan_single_run(values=MODEL, seed=1):
        space = create_single_run_space(DATASET | values, seed)
        (run,) = plan_grid(space, DatasetCache(paths, store).prepare_dataset)
        return run

    return plan_single_run


def train_run(store, run):
    return Worker(store, "cpu").train_pack([run.training])[0]


@pytest.fixture
def get_value(store, plan_run):
    """A function that returns the model's VALUE, and whether the stored result was reused."""

    def run_or_reuse(values=MODEL):
        run = plan_run(values)
        result = store.read_run_result(run.training.key)
        is_reused = result is not None and is_current(run.training, result)
        if not is_reused:
            worker = Worker(store, "cpu")
            compute_stages_locally(worker, store.find_missing_stages([run.training]))
            (result,) = worker.train_pack([run.training])
        return result.metrics["selected_epoch"], is_reused

    return run_or_reuse


@pytest.mark.parametrize("location", ["import_statement", "run_statement"])
@pytest.mark.parametrize(
    ("statement", "path", "template"),
    [
        (EXTEND_PATH + "from sizes import VALUE", "lib/sizes.py", "VALUE = {}"),
        (EXTEND_PATH + "from parts.sizes import VALUE", "lib/parts/sizes.py", "VALUE = {}"),
        ("VALUE = importlib.import_module('sizes').VALUE", "models/sizes.py", "VALUE = {}"),
        ("from models.sizes import VALUE", "models/sizes.py", "VALUE = {}"),
        ("from .sizes import VALUE", "models/sizes.py", "VALUE = {}"),
        ("from ..common.sizes import VALUE", "common/sizes.py", "VALUE = {}"),
        ("from sizes import VALUE", "sizes.py", "VALUE = {}"),
        (READ_CONFIG, "lib/value.cfg", "{}"),
        ("VALUE = json.loads(Path('value' + '.cfg').read_text())", "value.cfg", "{}"),
        ("VALUE = len(list((ROOT / 'lib').glob('*')))", "lib/{}.part", ""),
        ("VALUE = os.path.getsize('value.bin')", "value.bin", "{0:{0}}"),
    ],
)
def test_edit_of_input_invalidates_result(get_value, location, statement, path, template):
    write_model(**{location: statement})
    for value in (1, 2):
        write_file(path.format(value), template.format(value))
        assert [get_value(), get_value()] == [(value, False), (value, True)]


@pytest.mark.parametrize("values", [PYG_MODEL, LOOP_MODEL])
def test_library_files_are_not_inputs(store, plan_run, values):
    run = plan_run(values)
    for _ in range(2):
        assert Worker(store, "cpu").train_pack([run.training])[0].inputs == {}


def test_creation_of_optional_file_invalidates_result(get_value):
    write_model("VALUE = 2 if os.path.exists('override.json') else 1")
    assert get_value() == (1, False)
    write_file("override.json", "{}")
    assert get_value() == (2, False)


def test_environment_variable_change_invalidates_result(get_value, monkeypatch):
    write_model("VALUE = int(os.environ.get('METHOD_VALUE', 1))")
    assert [get_value(), get_value()] == [(1, False), (1, True)]
    monkeypatch.setenv("METHOD_VALUE", "2")
    assert get_value() == (2, False)


def test_directory_in_sys_path_takes_precedence_over_project_root(get_value):
    write_model(EXTEND_PATH + "from sizes import VALUE")
    write_file("sizes.py", "VALUE = 1")
    write_file("lib/sizes.py", "VALUE = 2")
    assert get_value() == (2, False)


def test_dotted_name_resolves_to_project_file(get_value):
    write_model("VALUE = 3")
    assert get_value({"model": "models.method:train_model"}) == (3, False)
    assert get_value() == (3, True)


def test_copied_project_reads_its_own_files(get_value, tmp_path):
    write_model(READ_CONFIG)
    write_file("lib/value.cfg", "1")
    assert get_value() == (1, False)
    copy = shutil.copytree(Path.cwd(), tmp_path / "copy")
    write_file(copy / "lib/value.cfg", "2")
    assert get_value({"model": f"{copy}/{MODEL['model']}"}) == (2, False)


def test_output_files_and_unread_files_are_not_inputs(get_value):
    statements = [
        "torch.save(torch.rand(1), 'best.pt'); torch.load('best.pt')",
        "Path('log.txt').write_text('start'); Path('log.txt').read_text()",
    ]
    write_model("VALUE = 1", "; ".join(statements))
    assert get_value() == (1, False)
    for path in ("best.pt", "log.txt", "models/notes.txt"):
        write_file(path, "changed")
    assert get_value() == (1, True)


def test_input_of_attack_invalidates_dependent_stages_and_runs(local_sweep, cli, write_space):
    code = """\
from pathlib import Path
from ray_fair.own import Edit
def remove_edges(task):
    return Edit(removed=task.graph.edges[: int(Path("count.cfg").read_text())])
"""
    write_file("attack.py", code)
    keys = {"attack": ["none", f"{Path.cwd()}/attack.py:remove_edges"]} | DEFENSE
    space = write_space(keys)
    for count, pending_count in ((5, 2), (7, 1), (5, 1)):
        write_file("count.cfg", str(count))
        assert f"{pending_count} to train" in cli("sweep", space, "--dry-run").out
        assert f"Trained {pending_count} of 2 runs" in cli("sweep", space).err
        removed_counts = ray_fair.load_results("study")["attack_edges_removed"]
        assert (len(removed_counts), removed_counts.max()) == (2, count)
    assert "Nothing to do" in cli("sweep", space).err


def test_run_retrains_after_input_edit(paths):
    write_model(READ_CONFIG)
    for value in (1, 2):
        write_file("lib/value.cfg", str(value))
        assert ray_fair.run(DATASET | MODEL)["selected_epoch"] == value


def test_result_without_recorded_inputs_is_current_only_for_builtin_methods():
    write_model("VALUE = 1")
    result, runner = Result(name="node", ended=0), PluginRunner()
    assert is_current(runner.plan({"model": "gcn"}), result)
    assert not is_current(runner.plan(MODEL), result)
    assert is_current(runner.plan(MODEL), replace(result, inputs={}))


def test_code_version_is_verifiable_from_another_directory(monkeypatch, tmp_path):
    write_model("from sizes import VALUE")
    write_file("sizes.py", "VALUE = 1")
    method, helper = f"{Path.cwd()}/{MODEL['model']}", Path("sizes.py").absolute()
    version = get_code_versions(PluginRunner().plan(MODEL))["model"]
    monkeypatch.chdir(tmp_path)
    assert has_code_version(method, version)
    helper.write_text("VALUE = 2")
    assert not has_code_version(method, version)


@pytest.mark.parametrize(
    "statement",
    [
        "d = tempfile.TemporaryDirectory(); os.mkdir(d.name + '/a'); p = d.name + '/a/best.pt'; "
        "torch.save(1, p); torch.load(p); d.cleanup()",
        "os.makedirs('ckpt', exist_ok=True); torch.save(1, f'ckpt/{seed}_1.pt'); "
        "torch.load(max(Path('ckpt').glob(f'{seed}_*.pt')))",
        "p = Path('history.json'); p.write_text((p.read_text() if p.exists() else '') + 'x')",
        "p = 'history.pt'; torch.save(torch.load(p) + 1 if os.path.exists(p) else 0, p)",
        "f = open('log.txt', 'a+'); f.write('x'); f.close()",
    ],
)
def test_outputs_invalidate_no_seed(store, plan_run, statement):
    write_model("VALUE = 1", statement)
    path = Path("models/method.py")
    path.write_text(path.read_text().replace("(task)", "(task, seed)"))
    runs = [plan_run(seed=seed) for seed in (1, 2, 1, 3)]
    results = [train_run(store, run) for run in runs]
    for run, result in zip(runs, results, strict=True):
        assert is_current(run.training, result), result.inputs


@pytest.mark.parametrize(
    "statement",
    [
        "os.makedirs('lib', exist_ok=True)",
        "os.makedirs('out/lib'); open('out/lib/value.cfg', 'w').close(); shutil.rmtree('out')",
        "tempfile.NamedTemporaryFile(dir='lib').close()",
        "p = ROOT / 'lib' / 'value.cfg'; p.write_text(p.read_text())",
        "open('lib/value.cfg', 'r+').close()",
    ],
)
def test_input_next_to_outputs_invalidates_result(get_value, statement):
    write_model(run_statement=f"{statement}; {READ_CONFIG}")
    for value in (1, 2):
        write_file("lib/value.cfg", str(value))
        assert [get_value(), get_value()] == [(value, False), (value, True)]


def test_main_block_written_and_system_literals_are_not_inputs(store, plan_run):
    statements = [
        "VALUE = 1; os.path.exists('/proc/meminfo')",
        "def export(df): df.to_csv('results.csv'); open('log.txt', mode='a')",
        "if __name__ == '__main__': print('study.yaml', os.getenv('METHOD_VALUE'))",
    ]
    write_model("\n".join(statements))
    assert train_run(store, plan_run()).inputs == {}


def test_worker_imports_module_from_sys_path_of_driver(store, plan_run, monkeypatch):
    write_file("lib/driver_sizes.py", "VALUE = 4")
    write_model(EXTEND_PATH + "from driver_sizes import VALUE")
    with monkeypatch.context() as patch:
        patch.syspath_prepend("lib")
        importlib.import_module("driver_sizes")
        run = plan_run()
    del sys.modules["driver_sizes"]
    assert train_run(store, run).metrics["selected_epoch"] == 4


@pytest.mark.parametrize(
    ("import_statement", "run_statement"),
    [
        ("", "VALUE = int(os.getenv('METHOD_VALUE', 1))"),
        ("", "name = 'METHOD_VALUE'; VALUE = int(os.environ.get(name, 1))"),
        ("VALUE = int(os.getenv('method_value'.upper(), 1))", "pass"),
    ],
)
def test_worker_uses_variables_of_driver(
    store, plan_run, monkeypatch, import_statement, run_statement
):
    write_model(import_statement, run_statement)
    monkeypatch.setenv("METHOD_VALUE", "7654321")
    run = plan_run()
    monkeypatch.delenv("METHOD_VALUE")
    (result,) = Worker(store, "cpu").train_pack([pickle.loads(pickle.dumps(run.training))])
    assert result.metrics["selected_epoch"] == 7654321
    assert "7654321" not in f"{result.inputs} {run.training.settings}"
    assert is_current(run.training, result)
    assert not is_current(plan_run().training, result)


def test_copy_of_environment_is_not_an_input(store, plan_run):
    write_model("VALUE = 1", "dict(os.environ), {**os.environ}, os.environ.copy(), Path.home()")
    assert train_run(store, plan_run()).inputs == {}


def test_result_of_concurrent_project_is_rejected(store, plan_run, monkeypatch):
    write_model("VALUE = int(os.environ.get('METHOD_VALUE', 1))")
    run = plan_run()
    monkeypatch.setenv("METHOD_VALUE", "2")
    other_run = plan_run()
    train_run(store, other_run)
    assert store.read_reusable_result(run.training) is None
    result = _StoredResults(store, [run], {})[run.training.key]
    assert result.error.startswith("env:METHOD_VALUE differs")
    assert not result.metrics
    assert store.read_reusable_result(other_run.training).metrics["selected_epoch"] == 2


def test_records_omit_runs_that_an_edit_outdated(paths, store, plan_run, caplog):
    write_model(READ_CONFIG)
    recorder = Recorder(paths, create_single_run_space(DATASET | {"model": "gcn"}, 1))
    runs = []
    for seed in (1, 2):
        write_file("lib/value.cfg", str(seed))
        runs.append(plan_run(seed=seed))
        recorder.record_runs([(runs[-1], train_run(store, runs[-1]))])
    with caplog.at_level("INFO", "ray_fair"):
        (record,) = recorder.get_records(runs)
    assert record.scores["selected_epoch"] == 2
    assert f"Changed: input={Path.cwd()}/lib/value.cfg." in caplog.text
    assert "Sweep again" in caplog.text
