"""Detect and revert changes to the global state of this process. Importing this imports torch."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

_ABSENT = object()
_BLAS_LIBRARIES = ThreadpoolController().select(user_api="blas")
_PATCHABLE_MODULES = (
    *("math", "random", "numpy", "numpy.random", "scipy.sparse", "torch_geometric.nn"),
    *("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim"),
)
"""Monkey patches are reverted in these modules, in ray_fair's, and in the classes of both."""


@dataclass(frozen=True)
class _Setting:
    getter: Callable[[], Any]
    setter: Callable[[Any], object]
    default: Any = None
    """The value that every run starts with, or None to keep the value of the process."""

    def get_value(self) -> Any:
        """Return None if the value is undefined, as a legacy TF32 flag is once a new one is set."""
        try:
            return self.getter()
        except RuntimeError, FileNotFoundError:
            return None

    def set_value(self, value: Any) -> None:
        if value is not None and value != self.get_value():
            self.setter(value)


class StateChange(NamedTuple):
    setter: Callable[[Any], object]
    old_value: Any
    new_value: Any


def _wrap_attribute(owner: Any, name: str, default: Any = None) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), default)


def _wrap_mapping(mapping: MutableMapping[Any, Any]) -> _Setting:
    def replace_items(items: dict[Any, Any]) -> None:
        for key in mapping.keys() - items.keys():
            del mapping[key]
        mapping.update(items)

    return _Setting(partial(dict, mapping), replace_items)


def _list_global_module_hooks() -> list[dict[Any, Any]]:
    """Return the registries of `register_module_forward_hook` and so on, which are private."""
    return [
        registry
        for name, registry in vars(torch.nn.modules.module).items()
        if name.startswith("_global_") and isinstance(registry, dict)
    ]


_backends: Any = torch.backends
_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(
        lambda: str(torch.get_default_device()),
        lambda device: torch.set_default_device(None if device == "cpu" else device),
        "cpu",
    ),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    # Half of the smallest normal float is zero only if denormal numbers are flushed.
    _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal, False),
    *(
        _Setting(partial(getter, device), partial(setter, device), default)
        for device in ("cpu", "cuda")
        for getter, setter, default in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled, False),
            (torch.get_autocast_dtype, torch.set_autocast_dtype, None),
        )
    ),
    # The legacy TF32 flags come first, since setting them overwrites `fp32_precision`.
    _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _wrap_attribute(_backends.cudnn, "allow_tf32"),
    *(
        _wrap_attribute(owner, "fp32_precision")
        for owner in (
            *(_backends, _backends.cudnn, _backends.mkldnn, _backends.cuda.matmul),
            *(_backends.cudnn.conv, _backends.mkldnn.conv, _backends.mkldnn.matmul),
        )
    ),
    *(_wrap_attribute(_backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _wrap_attribute(_backends.mkldnn, "enabled"),
    *(
        _wrap_attribute(_backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction")
        for dtype in ("fp16", "bf16")
    ),
    *(
        _Setting(
            getattr(_backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(_backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *map(_wrap_mapping, _list_global_module_hooks()),
    _Setting(np.geterr, lambda modes: np.seterr(**modes)),
    _Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    _Setting(lambda: list(sys.path), lambda entries: setattr(sys, "path", list(entries))),
    _wrap_attribute(sys, "dont_write_bytecode"),
    _Setting(Path.cwd, os.chdir),
    _wrap_mapping(os.environ),
)


class ProcessSnapshot:
    """The global settings, and the functions and classes of the patchable modules, at one time."""

    def __init__(self) -> None:
        self._values = [setting.get_value() for setting in _SETTINGS]
        self._namespaces = [(owner, dict(vars(owner))) for owner in _list_patchable_objects()]

    def find_changes(self) -> list[StateChange]:
        """Return each difference between this snapshot and the current state."""
        changes = [
            StateChange(setting.set_value, old_value, new_value)
            for setting, old_value in zip(_SETTINGS, self._values, strict=True)
            if (new_value := setting.get_value()) != old_value
        ]
        for owner, attributes in self._namespaces:
            for name, value in list(vars(owner).items()):
                old_value = attributes.get(name, _ABSENT)
                if (
                    value is not old_value
                    and callable(value)
                    and _overrides(owner, name, old_value)
                ):
                    changes.append(StateChange(partial(_set_member, owner, name), old_value, value))
        return changes


@contextmanager
def use_default_settings(thread_count: int | None) -> Iterator[None]:
    """Use torch's default numerical settings, and restore the caller's on exit.

    Args:
        thread_count: The number of threads of torch and BLAS, or None to keep the current numbers.
    """
    settings = [
        (setting, setting.get_value()) for setting in _SETTINGS if setting.default is not None
    ]
    previous_thread_count = torch.get_num_threads()
    try:
        for setting, _ in settings:
            setting.set_value(setting.default)
        torch.set_num_threads(thread_count or previous_thread_count)
        with torch.enable_grad(), _BLAS_LIBRARIES.limit(limits=thread_count):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        for setting, value in settings:
            setting.set_value(value)


def _list_patchable_objects() -> set[Any]:
    names = [
        *_PATCHABLE_MODULES,
        *(name for name in list(sys.modules) if name.startswith("ray_fair.")),
    ]
    modules = {sys.modules[name] for name in names if name in sys.modules}
    members = (member for module in modules for member in list(vars(module).values()))
    return modules | {member for member in members if issubclass(type(member), type)}


def _overrides(owner: Any, name: str, old_value: Any) -> bool:
    """Return whether the attribute `name` replaces a previous or an inherited one."""
    if old_value is not _ABSENT:
        return True
    return inspect.isclass(owner) and any(name in vars(base) for base in owner.__mro__[1:])


def _set_member(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
