"""Resolves `encoder.lm` to a model's identity, shape and directory. Imports no torch."""

import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ray_fair.core.errors import InputError
from ray_fair.core.stages import compute_digest
from ray_fair.link.lm import model_files
from ray_fair.link.lm.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, read_json_object

# huggingface_hub and Transformers read these variables at import. The last one stops Transformers
# from asking the Hub to convert a model's weights.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")

TINY = "tiny"
TINY_CONFIG: dict[str, Any] = {
    "model_type": "bert",
    "vocab_size": 2048,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}
TINY_INIT_STDS = {"other": 0.02, "position_embeddings": 0.002, "token_type_embeddings": 0.0}
"""Word embeddings are larger than position embeddings, so the model learns in a few dozen steps."""

_TINY_IDENTITY = f"tiny-{compute_digest([TINY_CONFIG, TINY_INIT_STDS])[:8]}"
_UNPADDED_FAMILIES = {"bert": "bert", "roberta": "bert", "xlm-roberta": "bert", "t5": "t5"}
_TYPES_WITH_SEPARABLE_ENCODER = {"t5", "mt5", "umt5"}
_TYPES_WITH_POSITION_OFFSET = {"roberta", "xlm-roberta", "camembert", "mpnet", "longformer"}
_POSITION_OFFSET = 2


@dataclass(frozen=True, kw_only=True)
class LanguageModelSource:
    """A resolved language model."""

    name: str
    """`tiny`, a directory, or a name on the Hugging Face Hub."""
    identity: str
    """The Hub commit or a hash of the files. Stage keys use this instead of `name`."""
    is_on_hub: bool
    model_type: str
    hidden_size: int
    layer_count: int
    max_token_count: int | None
    """The maximum sequence length, or None if the model has no limit."""
    checksums: tuple[tuple[str, str], ...] = ()
    """The name and SHA-256 of each file of a local directory, when it was resolved."""
    base: LanguageModelSource | None = None
    """The base model, if the directory holds only a PEFT adapter."""

    @property
    def family(self) -> str | None:
        """The key in `unpadded.STACKS`, or None if the model runs only on padded batches."""
        return _UNPADDED_FAMILIES.get(self.model_type)


def resolve_model(name: str) -> LanguageModelSource:
    """Identify the model `name` without downloading or loading its weights.

    Raises:
        InputError: If the model is missing, incomplete or not a text encoder.
    """
    if name == TINY:
        return _create_source(name, _TINY_IDENTITY, TINY_CONFIG, is_on_hub=False)
    if not name or not Path(name).is_dir():
        return _resolve_hub_name(name)
    directory = Path(name)
    _check_required_files(name, directory)
    checksums = model_files.compute_checksums(directory)
    if model_files.is_adapter_only(directory):
        base = _resolve_base_model(directory)
        identity = compute_digest([checksums, base.identity])
        source = replace(base, name=name, identity=identity, is_on_hub=False, base=base)
    else:
        config = read_json_object(directory / CONFIG_FILE)
        source = _create_source(name, compute_digest(checksums), config, is_on_hub=False)
    return replace(source, checksums=tuple(checksums.items()))


def list_model_files(directory: Path) -> list[Path]:
    """Return the files that, copied into one directory, load as the model in `directory` does.

    For an adapter-only directory they include the files of its base model.
    """
    paths = model_files.list_files(directory)
    if not model_files.is_adapter_only(directory):
        return paths
    base_directory = fetch_model_directory(_resolve_base_model(directory))
    if model_files.has_tokenizer(directory):
        base_paths = model_files.list_model_only_files(base_directory)
    else:
        base_paths = model_files.list_files(base_directory)
    return list({path.name: path for path in [*paths, *base_paths]}.values())


def fetch_model_directory(source: LanguageModelSource) -> Path:
    """Return the directory of `source`, after downloading it from the Hub if necessary.

    Raises:
        InputError: If the download fails or lacks a required file.
    """
    if not source.is_on_hub:
        return Path(source.name)
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    config_path = try_to_load_from_cache(source.name, CONFIG_FILE, revision=source.identity)
    if isinstance(config_path, str) and not model_files.find_missing_file(Path(config_path).parent):
        return Path(config_path).parent
    try:
        # Weights are downloaded last, so their presence implies a complete snapshot.
        for patterns in (model_files.METADATA_PATTERNS, model_files.WEIGHT_PATTERNS):
            directory = snapshot_download(
                source.name,
                revision=source.identity,
                allow_patterns=patterns,
                ignore_patterns="*/*",
            )
    except Exception as error:
        raise _create_download_error(source.name, error) from error
    _check_required_files(source.name, Path(directory))
    return Path(directory)


def get_base_source(source: LanguageModelSource) -> LanguageModelSource:
    """Return the source whose directory holds the configuration and base weights of `source`."""
    if source.base and model_files.is_adapter_only(Path(source.name)):
        return source.base
    return source


def verify_checksums(source: LanguageModelSource) -> None:
    """Raise `InputError` if a file of `source` has changed since `resolve_model` hashed it."""
    if not source.checksums:
        return
    actual, expected = model_files.compute_checksums(Path(source.name)), dict(source.checksums)
    # A worker's copy of an adapter also holds the files of its base model.
    names = expected.keys() if source.base else expected.keys() | actual.keys()
    if changed := sorted(name for name in names if actual.get(name) != expected.get(name)):
        raise InputError(
            f"encoder.lm: {changed[0]} in {source.name} changed after this command started. "
            "Run the command again."
        )


@cache
def _resolve_hub_name(name: str) -> LanguageModelSource:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        # The cached commit takes precedence, so a new commit on the Hub does not restart a sweep.
        cached = try_to_load_from_cache(name, CONFIG_FILE)
        path = Path(cached if isinstance(cached, str) else hf_hub_download(name, CONFIG_FILE))
    except Exception as error:
        raise _create_download_error(name, error) from error
    return _create_source(name, path.parent.name, read_json_object(path), is_on_hub=True)


def _resolve_base_model(adapter_directory: Path) -> LanguageModelSource:
    config_path = adapter_directory / ADAPTER_CONFIG_FILE
    name = str(read_json_object(config_path).get("base_model_name_or_path") or "")
    if not name or name == TINY or model_files.has_adapter(Path(name)):
        raise InputError(
            f"encoder.lm: base_model_name_or_path in {config_path} is {name!r}. "
            "Set it to the directory or Hub name of a model that has no adapter."
        )
    try:
        return resolve_model(str(Path(name).absolute()) if Path(name).is_dir() else name)
    except InputError as error:
        raise InputError(f"{error} It is the base_model_name_or_path of {config_path}.") from None


def _create_source(
    name: str, identity: str, config: dict[str, Any], is_on_hub: bool
) -> LanguageModelSource:
    def get_first_value(*keys: str) -> Any:
        return next((config[key] for key in keys if key in config), None)

    model_type = config.get("model_type", "unknown")
    hidden_size = get_first_value("hidden_size", "d_model", "dim")
    layer_count = get_first_value("num_hidden_layers", "num_layers", "n_layers")
    needs_decoder = config.get("is_decoder") or (
        config.get("is_encoder_decoder") and model_type not in _TYPES_WITH_SEPARABLE_ENCODER
    )
    if not hidden_size or not layer_count or needs_decoder:
        raise InputError(
            f"encoder.lm: {name!r} is a {model_type} model, not a text encoder. "
            "Use an encoder such as BERT, RoBERTa, MiniLM or T5."
        )
    max_token_count = config.get("max_position_embeddings")
    if max_token_count and model_type in _TYPES_WITH_POSITION_OFFSET:
        max_token_count -= _POSITION_OFFSET
    return LanguageModelSource(
        name=name,
        identity=identity,
        is_on_hub=is_on_hub,
        model_type=model_type,
        hidden_size=hidden_size,
        layer_count=layer_count,
        max_token_count=max_token_count,
    )


def _check_required_files(name: str, directory: Path) -> None:
    if missing := model_files.find_missing_file(directory):
        raise InputError(
            f"encoder.lm: {name!r} has no {missing}. Save the model and its tokenizer with "
            "save_pretrained; weights are read from safetensors only."
        )


def _create_download_error(name: str, error: Exception) -> InputError:
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return InputError(
        f"encoder.lm: {name!r} is not a directory and could not be fetched from the Hugging Face "
        f"Hub ({reason}). Check the name and the connection, or use a model directory or {TINY}."
    )
