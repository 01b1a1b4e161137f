"""Create a catalog entry for a user's callable. Torch is imported only when one is read."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ray_fair.core.configuration import Choice, Configuration
from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError, RunError
from ray_fair.core.registry import USER_METHOD_PATTERN, Method, Params, select_params
from ray_fair.core.stages import Stage
from ray_fair.link.decoders.catalog import DecoderMethod
from ray_fair.link.decoders.params import TrainingParams
from ray_fair.node.attacks.catalog import Attack
from ray_fair.node.defenses.catalog import Defense
from ray_fair.node.models.catalog import VICTIMS, Victim
from ray_fair.node.models.params import EarlyStoppingParams
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.inputs import record_inputs
from ray_fair.plugins.parameters import MethodSignature
from ray_fair.plugins.source import read_source


class NetworkParams(TrainingParams):
    edge_dropout: float = Field(0.5, ge=0, le=1)
    """Under dropedge, the probability that an edge carries no message in an epoch."""


class EmbedderParams(NetworkParams):
    out_channels: int = Field(200, ge=1)
    """Width of the states whose dot products score the pairs."""


class UserMethodChoice(str):
    """The text `FILE.py:NAME` with its catalog entry. In stored results it is a plain `str`."""

    method: Method

    @classmethod
    def create(cls, text: str, method: Method) -> Self:
        choice = cls(text)
        choice.method = method
        return choice


def _plan_edit(
    key: str, configuration: Configuration, attack: Stage | None, split: int | None, seed: int
) -> Stage:
    choice = configuration.choices[key]
    call, _ = choice.get_worker_arguments(configuration.dataset_stats)
    return Stage(
        name=f"own_{key}",
        entry=f"ray_fair.plugins.edits:compute_{key}",
        version=choice.method.version,
        settings={"call": call, "protocol": configuration.protocol, "split": split, "seed": seed},
        parents={"data": configuration.data} | ({"attack": attack} if attack else {}),
    )


def _plan_attack(
    configuration: Configuration, choice: Choice, split: int | None, seed: int
) -> Stage:
    return _plan_edit("attack", configuration, None, split, seed)


@dataclass(frozen=True)
class _Interface:
    """One interface that a user's method can implement, identified by its argument names."""

    create_method: Callable[..., Method]
    required_arguments: tuple[str, ...]
    optional_arguments: tuple[str, ...] = ()
    trainer_params: type[Params] = Params
    overridable_keys: tuple[str, ...] = ()
    """The trainer's keys that belong to the callable instead if it has an argument of that name."""
    construction_check: str = ""
    """`module:name` of a function of (method, trainer params, stats) that constructs it once."""


_task_interface = partial(
    _Interface, required_arguments=("task",), optional_arguments=("rng", "seed", "protocol")
)
METHOD_INTERFACES = {
    "model": [
        _task_interface(Victim),
        _Interface(
            partial(Victim, version=2, defaults=VICTIMS["gcn"].defaults),
            required_arguments=("in_channels", "out_channels"),
            trainer_params=EarlyStoppingParams,
            overridable_keys=("selection", "tolerance", "fairness_weight"),
            construction_check="ray_fair.plugins.model:check_construction",
        ),
    ],
    "attack": [_task_interface(partial(Attack, plan=_plan_attack))],
    "defense": [_task_interface(partial(Defense, plan=partial(_plan_edit, "defense")))],
    "decoder": [
        _Interface(
            partial(DecoderMethod, version=2),
            required_arguments=("features",),
            optional_arguments=("train_edges", "sensitive", "backend"),
            trainer_params=NetworkParams,
            overridable_keys=("selection",),
            construction_check="ray_fair.plugins.decoder:check_construction",
        ),
        _Interface(
            partial(DecoderMethod, version=2),
            required_arguments=("in_channels", "out_channels"),
            trainer_params=EmbedderParams,
            overridable_keys=("selection",),
            construction_check="ray_fair.plugins.decoder:check_construction",
        ),
    ],
}


def read_user_method(key: str, text: str, base: Path | None) -> UserMethodChoice:
    """Read and import a user's method, and return its catalog entry.

    Args:
        key: One of `model`, `attack`, `defense` and `decoder`.
        text: `file.py:name` or `package.module:name`.
        base: The directory that a relative path starts from. None means the working directory.

    Raises:
        InputError: If the method cannot be imported, or implements no interface of `key`.
    """
    if not (parts := USER_METHOD_PATTERN.fullmatch(text)):
        raise InputError(
            f"{key}: {text!r} is not valid. Write FILE.py:NAME or PACKAGE.MODULE:NAME."
        )
    location, name = parts.groups()
    with _raise_as_input_error(f"{key}={text}"):
        source = read_source(location, name, base)

        from ray_fair.plugins.isolation import IsolatedImport, LoadedMethod

        with record_inputs() as recorder:
            recorder.add_method(source, {})
            code = IsolatedImport(source)
        source = source.model_copy(update={"environment": recorder.get_named_variables()})
        with code.activate():
            signature = MethodSignature(code.target)
            interface = _select_interface(key, signature)
            optional = [a for a in interface.optional_arguments if a in signature.parameters]
            supplied = (*interface.required_arguments, *optional)
            trainer = signature.remove_named_fields(
                interface.trainer_params, interface.overridable_keys
            )
            params_type = signature.create_params_type(trainer, supplied)

    @cache
    def bind_params(params: Any, stats: DatasetStats) -> tuple[MethodCall, Params]:
        values = signature.select_keywords(params.model_dump(by_alias=True), trainer)
        keywords = {name: value for name, value in values.items() if name not in supplied}
        call = MethodCall(source=source, keywords=keywords, supplied_arguments=supplied)
        trainer_params = select_params(interface.trainer_params, params)
        if interface.construction_check:
            check_construction = pkgutil.resolve_name(interface.construction_check)
            with _raise_as_input_error(f"{key}={text} cannot be built"), code.activate():
                check_construction(LoadedMethod(call, code), trainer_params, stats)
        return call, trainer_params

    method = interface.create_method(summary=text, params=params_type, entry=text, bind=bind_params)
    return UserMethodChoice.create(f"{source.location}:{name}", method)


def _select_interface(key: str, signature: MethodSignature) -> _Interface:
    interfaces = METHOD_INTERFACES[key]
    for interface in interfaces:
        if signature.parameters.keys() >= set(interface.required_arguments):
            return interface
    if signature.has_var_keyword and "in_channels" in interfaces[-1].required_arguments:
        return interfaces[-1]
    options = ", or else ".join(" and ".join(i.required_arguments) for i in reversed(interfaces))
    actual = ", ".join(signature.parameters) or "no argument"
    raise InputError(f"it must take {options}. It takes: {actual}.")


@contextmanager
def _raise_as_input_error(prefix: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        raise InputError(f"{prefix}: {error}") from None
