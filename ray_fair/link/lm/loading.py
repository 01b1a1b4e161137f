"""Loads pretrained models and tokenizers from local files, and selects the weights to tune."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from ray_fair.core.errors import InputError
from ray_fair.core.seeds import create_rng
from ray_fair.link.lm import model_files
from ray_fair.link.lm.params import TunedParams
from ray_fair.link.lm.resolution import (
    TINY,
    TINY_CONFIG,
    TINY_INIT_STDS,
    LanguageModelSource,
    fetch_model_directory,
    get_base_source,
    verify_checksums,
)
from ray_fair.nn.random import fork_seeded_rng

# isort: split
# Importing `resolution` disables telemetry, so it must precede these imports.
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_LOCAL_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_QUERY_AND_VALUE_NAMES = {
    *("query", "value", "q", "v", "q_lin", "v_lin"),
    *("q_proj", "v_proj", "query_proj", "value_proj"),
}
_FUSED_PROJECTION_NAMES = {"Wqkv", "in_proj", "qkv_proj", "query_key_value"}
_T5_OUTPUT_MODULES = ("encoder.final_layer_norm", "encoder.dropout")
_SAVE_ADVICE = "Save the model and its tokenizer again with save_pretrained, or use another model."


@contextmanager
def convert_errors(
    source: LanguageModelSource, failure: str, advice: str = _SAVE_ADVICE
) -> Iterator[None]:
    """Convert an exception that Transformers raises for `source` into an `InputError`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"encoder.lm: {source.name!r} {failure} ({reason}). {advice}") from error


def load_model(source: LanguageModelSource) -> Any:
    """Return the encoder without a task head: float32, in evaluation mode and frozen.

    A PEFT adapter in the model's directory is merged into the weights.

    Raises:
        InputError: If the files are invalid, incomplete or changed, or need custom code.
    """
    with fork_seeded_rng(0, torch.device("cpu")):
        model = _create_tiny_model() if source.name == TINY else _load_pretrained_model(source)
    return model.eval().requires_grad_(False)


def _create_tiny_model() -> Any:
    """The weights are drawn here, so that no release of Transformers can change them."""
    model = transformers.BertModel(transformers.BertConfig(**TINY_CONFIG))
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            std = TINY_INIT_STDS.get(name.split(".")[-2], TINY_INIT_STDS["other"])
            values = create_rng(0, TINY, name).normal(scale=std, size=weight.shape)
            weight.data.copy_(torch.from_numpy(values))
    return model


def _load_pretrained_model(source: LanguageModelSource) -> Any:
    base, directory = get_base_source(source), fetch_model_directory(source)
    with convert_errors(source, "could not be loaded"):
        config = _load_config(base)
        is_listed = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto_class = transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel
        with _link_files(
            model_files.list_model_only_files(fetch_model_directory(base))
        ) as linked_directory:
            model, report = auto_class.from_pretrained(
                linked_directory,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **_LOCAL_OPTIONS,
            )
        _check_loaded_weights(base, report["missing_keys"], report["mismatched_keys"])
        if model_files.has_adapter(directory):
            _merge_saved_adapter(model, source, directory)
    for used_source in {source, base}:
        verify_checksums(used_source)
    return model


def _load_config(source: LanguageModelSource) -> Any:
    directory = fetch_model_directory(source)
    custom_classes = model_files.read_json_object(directory / model_files.CONFIG_FILE).get(
        "auto_map", {}
    )
    # A model that is now built into Transformers may keep its auto_map, with the same class names.
    for auto_name in ("AutoConfig", "AutoModel"):
        reference = custom_classes.get(auto_name)
        if reference and not hasattr(transformers, reference.rpartition(".")[2]):
            raise InputError(
                f"encoder.lm: {source.name!r} needs custom code ({reference}), which ray_fair does "
                "not run. Use a model whose architecture is part of Transformers."
            )
    return transformers.AutoConfig.from_pretrained(directory, **_LOCAL_OPTIONS)


@contextmanager
def _link_files(paths: Iterable[Path]) -> Iterator[str]:
    """Yield a temporary directory of links to `paths`, so that loading reads no other file."""
    with TemporaryDirectory(prefix="ray_fair-model-") as directory:
        for path in paths:
            Path(directory, path.name).symlink_to(path.absolute())
        yield directory


def _check_loaded_weights(
    source: LanguageModelSource,
    missing_keys: Iterable[str],
    mismatched_keys: Iterable[tuple[Any, ...]],
) -> None:
    """Raise `InputError` if Transformers initialized a weight randomly instead of loading it."""
    if missing := sorted(key for key in missing_keys if not key.startswith("pooler.")):
        raise InputError(
            f"encoder.lm: {source.name!r} lacks weights, such as {missing[0]}. {_SAVE_ADVICE}"
        )
    if mismatched := sorted(mismatched_keys):
        name, actual_shape, expected_shape = mismatched[0]
        raise InputError(
            f"encoder.lm: {name} of {source.name!r} has shape {tuple(actual_shape)}, but "
            f"config.json implies {tuple(expected_shape)}. {_SAVE_ADVICE}"
        )


def _merge_saved_adapter(model: Any, source: LanguageModelSource, directory: Path) -> None:
    base_names = model.state_dict().keys()
    file_names = (model_files.ADAPTER_CONFIG_FILE, model_files.ADAPTER_WEIGHT_FILE)
    with _link_files(directory / name for name in file_names) as linked_directory:
        report = model.load_adapter(linked_directory, "saved")
    _check_loaded_weights(source, report.missing_keys, report.mismatched_keys)
    _merge_adapter_layers(model)
    if model.state_dict().keys() != base_names:
        raise InputError(
            f"encoder.lm: the adapter in {source.name!r} replaces whole modules. Merge it with "
            "PEFT's merge_and_unload, and save the result with save_pretrained."
        )
    model.delete_adapter("saved")


def load_tokenizer(source: LanguageModelSource, texts: Sequence[str]) -> Any:
    """Return the tokenizer of `source`. For `tiny`, it is built from the words of `texts`.

    Raises:
        InputError: If the tokenizer's files are invalid or changed, or need custom code.
    """
    if source.name == TINY:
        return _create_word_tokenizer(texts)
    base = get_base_source(source)
    tokenizer_source = source if model_files.has_tokenizer(fetch_model_directory(source)) else base
    with convert_errors(source, "has a tokenizer that could not be loaded"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            fetch_model_directory(tokenizer_source), config=_load_config(base), **_LOCAL_OPTIONS
        )
    verify_checksums(tokenizer_source)
    return tokenizer


def _create_word_tokenizer(texts: Sequence[str]) -> Any:
    splitter = pre_tokenizers.Whitespace()
    word_counts = Counter(
        word for text in texts for word, _ in splitter.pre_tokenize_str(text.lower())
    )
    words = ["[PAD]", "[UNK]", "[CLS]"]
    words += [word for word, _ in word_counts.most_common(TINY_CONFIG["vocab_size"] - len(words))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", vocabulary["[CLS]"])]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]"
    )


def check_vocabulary(source: LanguageModelSource, model: Any, tokenizer: Any) -> None:
    """Raise `InputError` if `tokenizer` has a token id for which `model` has no embedding."""
    token_count = max(tokenizer.get_vocab().values()) + 1
    embedding_count = getattr(model.config, "vocab_size", token_count)
    if token_count > embedding_count:
        raise InputError(
            f"encoder.lm: the tokenizer of {source.name!r} has {token_count} tokens, but the model "
            f"has {embedding_count} embeddings. Call model.resize_token_embeddings(len(tokenizer)) "
            "and save the model again."
        )


def tokenize_texts(
    source: LanguageModelSource, texts: Sequence[str], max_length: int
) -> dict[str, np.ndarray]:
    """Return `ids` (all texts' tokens concatenated, then one padding token) and text `lengths`."""
    tokenizer = load_tokenizer(source, texts)
    padding_id = tokenizer.pad_token_id or 0
    sequences = tokenizer(list(texts), truncation=True, max_length=max_length)["input_ids"]
    # Without special tokens an empty text has no token, and its mean would be undefined.
    sequences = [sequence or [padding_id] for sequence in sequences]
    return {
        "ids": np.fromiter(chain(*sequences, [padding_id]), dtype=np.int32),
        "lengths": np.array([len(sequence) for sequence in sequences]),
    }


def get_layers(model: Any) -> list[nn.Module]:
    """Return the transformer layers, lowest first, or [] if the model reuses a single layer."""
    layer_count = model.config.num_hidden_layers
    candidates = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next((list(layers) for layers in candidates if len(layers) == layer_count), [])


def get_tuned_modules(model: Any, train_layers: int | None) -> list[nn.Module]:
    """Return the modules that are tuned and apply dropout: the top `train_layers`, or all.

    Raises:
        InputError: If `train_layers` is set and the model has no separate layers.
    """
    if train_layers is None:
        return [model]
    if not (layers := get_layers(model)):
        raise InputError(
            f"encoder.train_layers: {model.config.model_type} has no separate layers. "
            "Set encoder.train_layers=null."
        )
    output_modules = [
        module for name, module in model.named_modules() if name in _T5_OUTPUT_MODULES
    ]
    return layers[-train_layers:] + output_modules


def _get_tuned_submodules(model: Any, train_layers: int | None) -> dict[str, nn.Module]:
    tuned_modules = {
        submodule
        for module in get_tuned_modules(model, train_layers)
        for submodule in module.modules()
    }
    return {name: module for name, module in model.named_modules() if module in tuned_modules}


def find_lora_targets(model: Any, train_layers: int | None) -> list[str]:
    """Return the names of the query and value projections, or of fused query-key-value ones.

    Raises:
        InputError: If the model has neither.
    """
    names = _get_tuned_submodules(model, train_layers)
    for suffixes in (_QUERY_AND_VALUE_NAMES, _FUSED_PROJECTION_NAMES):
        if targets := [name for name in names if name.rpartition(".")[2] in suffixes]:
            return targets
    raise InputError(
        f"encoder.tuning: {model.config.model_type} has no query and value projections for LoRA. "
        "Set encoder.tuning=full."
    )


def enable_tuning(model: Any, params: TunedParams) -> None:
    """Enable gradients for the tuned weights, or add LoRA adapters drawn from torch's generator."""
    if params.tuning == "full":
        for name, module in _get_tuned_submodules(model, params.train_layers).items():
            for weight in module.parameters(recurse=False):
                weight.requires_grad_(not name.startswith("pooler"))
        return

    import peft

    targets = find_lora_targets(model, params.train_layers)
    config = peft.LoraConfig(r=8, lora_alpha=8, lora_dropout=0.2, target_modules=targets)
    peft.inject_adapter_in_model(config, model).eval()


def merge_adapters(model: Any) -> None:
    """Merge the LoRA adapters that `enable_tuning` added, if any, into their base layers."""
    _merge_adapter_layers(model)
    vars(model).pop("peft_config", None)


def _merge_adapter_layers(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            model.set_submodule(name, module.base_layer)
