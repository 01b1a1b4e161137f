"""Model directories and Hub names: their keys, their adapters and their preflight errors."""

import json
import re
import shutil
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from ray_fair.core.errors import InputError
from ray_fair.core.paths import compute_file_sha256
from ray_fair.core.stages import compute_digest, list_ancestors
from ray_fair.link.lm.loading import load_model, load_tokenizer
from ray_fair.link.lm.model_files import METADATA_PATTERNS
from ray_fair.link.lm.preflight import prepare_models
from ray_fair.link.lm.resolution import list_model_files, resolve_model
from ray_fair.nn.random import fork_seeded_rng
from tests.link.factories import SIMTEG, get_encoder_output

COMMIT = "0123456789" * 4
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"
TOKEN_IDS = torch.tensor([[2, 5, 6, 7]])


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, with network access disabled."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.fixture
def directory(get_model_directory, tmp_path):
    return shutil.copytree(get_model_directory("bert"), tmp_path / "my model")


@pytest.fixture
def hub_model(directory, hub_cache, tmp_path):
    """The name and snapshot directory of a model in `hub_cache`."""
    repository = hub_cache / f"models--tests--{tmp_path.name}"
    snapshot = shutil.copytree(directory, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return f"tests/{tmp_path.name}", snapshot


def get_run_key(runner, name):
    return runner.plan(SIMTEG | {"encoder.lm": str(name)}).key


def run_preflight(runner, name, values=()):
    prepare_models(
        list_ancestors([runner.plan(SIMTEG | {"encoder.lm": str(name), **dict(values)})])
    )


def compute_states(model):
    return model.eval()(input_ids=TOKEN_IDS).last_hidden_state


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def remove_weight(path, suffix="encoder.layer.0.output.dense.weight"):
    weights = load_file(path)
    del weights[next(name for name in weights if name.endswith(suffix))]
    save_file(weights, path)


def shift_weights(path):
    save_file({name: values + 0.01 for name, values in load_file(path).items()}, path)


def save_adapter(base, directory, auto_class=transformers.AutoModel, **options):
    """Save a nonzero LoRA adapter of `base` in `directory`, and return the adapted states."""
    with fork_seeded_rng(0, torch.device("cpu")):
        config = peft.LoraConfig(
            target_modules=["query", "value"], init_lora_weights=False, **options
        )
        model = peft.get_peft_model(auto_class.from_pretrained(str(base)), config)
    model.save_pretrained(directory, save_embedding_layers=False)
    return compute_states(model.get_base_model().base_model)


def test_directory_key_depends_on_content_only(runner, get_model_directory, directory):
    expected = get_run_key(runner, get_model_directory("bert"))
    for name in ("README.md", "optimizer.pt", "pytorch_model.bin"):
        (directory / name).write_text("not read by loading")
    assert get_run_key(runner, directory) == expected
    remove_weight(directory / "model.safetensors")
    assert get_run_key(runner, directory) != expected


def test_directory_identity_is_the_digest_of_its_file_checksums(get_model_directory):
    directory = Path(get_model_directory("bert"))
    checksums = {path.name: compute_file_sha256(path) for path in directory.iterdir()}
    assert resolve_model(str(directory)).identity == compute_digest(checksums)


def test_patterns_match_the_files_of_every_transformers_tokenizer():
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for definition in re.findall(
            r"^VOCAB_FILES_NAMES = {(.*?)}", path.read_text(), re.S | re.M
        ):
            names.update(re.findall(r': "([^"]+)"', definition))
    assert {"vocab.txt", "bpe.codes"} <= names
    assert [
        name for name in names if not any(fnmatch(name, pattern) for pattern in METADATA_PATTERNS)
    ] == []


@pytest.mark.parametrize("naming", ["index", "config"])
def test_hashes_and_loads_weight_files_with_custom_names(runner, directory, naming):
    expected = compute_states(load_model(resolve_model(str(directory))))
    path = (directory / "model.safetensors").rename(directory / "part-1.safetensors")
    if naming == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(path), path.name)}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        update_json(directory / "config.json", transformers_weights=path.name)
    torch.testing.assert_close(compute_states(load_model(resolve_model(str(directory)))), expected)
    key = get_run_key(runner, directory)
    shift_weights(path)
    assert get_run_key(runner, directory) != key


@pytest.mark.parametrize("layout", ["embedded", "separate", "classifier", "hub"])
def test_hashes_and_merges_a_saved_adapter(runner, directory, hub_model, tmp_path, layout):
    adapter = directory if layout == "embedded" else tmp_path / "adapter"
    if layout == "classifier":
        classifier = transformers.AutoModelForSequenceClassification
        expected = save_adapter(directory, adapter, classifier, task_type="SEQ_CLS")
    else:
        expected = save_adapter(directory, adapter)
    if layout == "hub":
        update_json(adapter / "adapter_config.json", base_model_name_or_path=hub_model[0])
    source = resolve_model(str(adapter))
    model = load_model(source)
    torch.testing.assert_close(compute_states(model), expected)
    assert not torch.allclose(compute_states(load_model(resolve_model(hub_model[0]))), expected)
    run_preflight(runner, adapter, {"encoder.tuning": "lora"})
    model.save_pretrained(tmp_path / "export")
    assert (tmp_path / "export" / "model.safetensors").exists()

    # A cluster worker receives these files in one directory.
    (copy := tmp_path / "copy").mkdir()
    for path in list_model_files(adapter):
        shutil.copy(path, copy)
    copied_source = replace(source, name=str(copy))
    torch.testing.assert_close(compute_states(load_model(copied_source)), expected)
    assert load_tokenizer(copied_source, ()).vocab == load_tokenizer(source, ()).vocab

    keys = [get_run_key(runner, adapter)]
    for path in (adapter / "adapter_model.safetensors", directory / "model.safetensors"):
        shift_weights(path)
        keys.append(get_run_key(runner, adapter))
    assert len(set(keys)) == (2 if layout == "hub" else 3)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("pickled", "no adapter_model.safetensors"),
        ("unknown base", "base_model_name_or_path"),
        ("own base", "a model that has no adapter"),
        ("incomplete adapter", "lacks weights"),
        ("incomplete base", "lacks weights"),
    ],
)
def test_rejects_an_invalid_adapter(runner, directory, tmp_path, problem, message):
    adapter = directory if problem == "incomplete base" else tmp_path / "adapter"
    save_adapter(directory, adapter)
    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    {
        "pickled": lambda: weights.rename(adapter / "adapter_model.bin"),
        "unknown base": lambda: update_json(config, base_model_name_or_path="tests/unknown"),
        "own base": lambda: update_json(config, base_model_name_or_path=str(adapter)),
        "incomplete adapter": lambda: remove_weight(weights, "lora_B.weight"),
        "incomplete base": lambda: remove_weight(directory / "model.safetensors"),
    }[problem]()
    with pytest.raises(InputError, match=message):
        run_preflight(runner, adapter)


def test_rejects_files_that_change_after_planning(directory):
    source = resolve_model(str(directory))
    shift_weights(directory / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors in .* changed"):
        load_model(source)


def test_rejects_missing_pretrained_weights(directory):
    remove_weight(directory / "model.safetensors")
    with pytest.raises(InputError, match="lacks weights"):
        load_model(resolve_model(str(directory)))


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("model.safetensors", "safetensors only"),
        ("tokenizer.json", "no tokenizer files"),
        ("config.json", "no config"),
    ],
)
def test_rejects_an_incomplete_directory(directory, file_name, message):
    (directory / file_name).rename(directory / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        resolve_model(str(directory))


@pytest.mark.parametrize(
    ("file_name", "corrupt_content", "message"),
    [
        ("model.safetensors", lambda content: LFS_POINTER.encode(), "git lfs pull"),
        ("tokenizer.json", lambda content: LFS_POINTER.encode(), "git lfs pull"),
        ("model.safetensors", lambda content: content[:-100], "truncated or corrupt"),
        ("model.safetensors", lambda content: content[:100], "truncated or corrupt"),
        ("model.safetensors", lambda content: b"", "truncated or corrupt"),
        ("tokenizer.json", lambda content: content[:-100], "tokenizer that could not be loaded"),
        ("config.json", lambda content: content[:-100], "not a valid JSON object"),
    ],
)
def test_preflight_rejects_a_corrupt_file(runner, directory, file_name, corrupt_content, message):
    (directory / file_name).write_bytes(corrupt_content((directory / file_name).read_bytes()))
    with pytest.raises(InputError, match=message):
        run_preflight(runner, directory)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.CustomConfig"}}, "custom code"),
        ({"auto_map": {"AutoModel": "owner/name--code.AlibiBertModel"}}, "custom code"),
        ({"model_type": "unreleased"}, "could not be loaded"),
        ({"vocab_size": 90}, r"has shape \(80, 16\), but config.json implies \(90, 16\)"),
    ],
)
def test_preflight_rejects_an_unsupported_config(runner, directory, values, message):
    update_json(directory / "config.json", **values)
    with pytest.raises(InputError, match=message):
        run_preflight(runner, directory)


def test_preflight_rejects_added_tokens_until_the_embeddings_are_resized(runner, directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens([f"added{index}" for index in range(80)])
    tokenizer.save_pretrained(directory)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        run_preflight(runner, directory)
    model = transformers.AutoModel.from_pretrained(directory)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(directory)
    run_preflight(runner, directory)


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("fnet", {"encoder.tuning": "lora"}, "Set encoder.tuning=full"),
        ("albert", {"encoder.train_layers": 1}, "no separate layers"),
    ],
)
def test_preflight_rejects_unsupported_tuning(
    runner, get_model_directory, model_type, values, message
):
    values |= {"encoder.precision": "float32"}
    with pytest.raises(InputError, match=message):
        run_preflight(runner, get_model_directory(model_type), values)


def test_preflight_rejects_a_model_that_fails_in_bfloat16(runner, get_model_directory, monkeypatch):
    run_preflight(runner, get_model_directory("deberta"))
    monkeypatch.setattr("ray_fair.link.lm.precision._FLOAT32_ONLY_TYPES", set())
    with pytest.raises(InputError, match=r"Set encoder\.precision=float32"):
        run_preflight(runner, get_model_directory("deberta"))


def test_cli_prints_one_message_before_any_stage_starts(cli, directory):
    (directory / "model.safetensors").write_text(LFS_POINTER)
    values = ["dataset=synthetic_text", "encoder=simteg", f"encoder.lm={directory}", "decoder=head"]
    result = cli("run", *(f"--set={value}" for value in values))
    assert result.status == 2
    assert "git lfs pull" in result.err
    assert "Traceback" not in result.err
    assert "oracle" not in result.err


def test_rejects_a_model_that_is_not_a_text_encoder(directory):
    (directory / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 8}))
    with pytest.raises(InputError, match="gpt2 model, not a text encoder"):
        resolve_model(str(directory))


def test_cached_hub_model_is_keyed_by_commit_and_loads_offline(runner, hub_model):
    values = {"encoder": "vanilla", "encoder.lm": hub_model[0], "encoder.precision": "float32"}
    run = runner.plan(values)
    assert run.parents["embeddings"].settings["lm"] == COMMIT
    prepare_models(list_ancestors([run]))
    assert get_encoder_output(runner, values).arrays["embeddings"].shape == (200, 16)


def test_planning_needs_no_weights_and_preflight_reports_a_failed_download(runner, hub_model):
    name, snapshot = hub_model
    (snapshot / "model.safetensors").unlink()
    stages = list_ancestors([runner.plan(SIMTEG | {"encoder.lm": name})])
    with pytest.raises(InputError, match=r"encoder\.lm"):
        prepare_models(stages)
    for unknown in ("tests/unknown", "/no/such/directory"):
        with pytest.raises(InputError, match="not a directory and could not be fetched"):
            resolve_model(unknown)
