"""Execute a user's code so that it affects neither other runs nor the calling process."""

import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ray_fair.core.errors import InputError, MethodError, RunError, suggest_name
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.nn.random import fork_seeded_rng
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.importing import SourceImporter
from ray_fair.plugins.inputs import audit_file_access, register_method
from ray_fair.plugins.packages import is_library_path
from ray_fair.plugins.process_state import ProcessSnapshot, StateChange
from ray_fair.plugins.source import MethodSource

_MAX_LISTED_NAMES = 20


class IsolatedImport:
    """A fresh import of a user's code, with its own modules and its own global settings.

    Attributes:
        target: The class or function that `source` names.

    Raises:
        InputError: If the module has no such callable.
        MethodError: If the import raises an exception.
    """

    def __init__(self, source: MethodSource) -> None:
        self._importer = SourceImporter(source)
        self._changes: list[StateChange] = []
        self._is_active = False
        with self.activate():
            # Python validates bytecode by size and whole seconds, which can miss a quick edit.
            sys.dont_write_bytecode = True
            if Path(source.working_directory).is_dir():
                os.chdir(source.working_directory)
            for name, value in source.environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            module = self._importer.import_module()
            self.target: Any = getattr(module, source.name, None)
        if not callable(self.target):
            names = [name for name, value in vars(module).items() if callable(value)]
            fallback = "Check its spelling." if len(names) > _MAX_LISTED_NAMES else ""
            hint = suggest_name(source.name, names, fallback=fallback)
            raise InputError(f"the module has no class or function {source.name}. {hint}".strip())

    @contextmanager
    def activate(self, seed: int = 0, device: str = "cpu") -> Iterator[None]:
        """Enter the scope in which the user's code runs. A nested scope only seeds again.

        The code's earlier changes to global state are applied on entry, and all are reverted on
        exit. Standard output is redirected to standard error.

        Args:
            seed: The seed of the global generators of torch, NumPy and Python.
            device: The device whose torch generator is seeded in addition to the CPU's.

        Raises:
            MethodError: If the block raises an unexpected exception or tries to exit the process.
        """
        if self._is_active:
            with _seed_global_generators(seed, device):
                yield
            return
        with (
            _seed_global_generators(seed, device),
            self._swap_process_state(),
            self._importer.install(),
            warnings.catch_warnings(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            redirect_stdout(sys.stderr),
            _convert_exceptions(),
            _intercept_process_exit(),
            audit_file_access(),
        ):
            yield

    @contextmanager
    def _swap_process_state(self) -> Iterator[None]:
        snapshot = ProcessSnapshot()
        self._is_active = True
        try:
            for change in self._changes:
                change.setter(change.new_value)
            yield
        finally:
            self._is_active = False
            self._changes = snapshot.find_changes()
            for change in self._changes:
                change.setter(change.old_value)


class LoadedMethod:
    """A user's class or function, bound to the keyword arguments of `call`."""

    def __init__(self, call: MethodCall, code: IsolatedImport) -> None:
        self._call, self._target = call, code.target
        self.name, self.activate = call.source.name, code.activate

    @classmethod
    def load(cls, call: MethodCall) -> Self:
        """Import the code of `call` for one run."""
        register_method(call.source, call.keywords)
        return cls(call, IsolatedImport(call.source))

    def __call__(self, **available: Any) -> Any:
        """Call the method with those of `available` that it accepts. Use this inside `activate`."""
        arguments = {name: available[name] for name in self._call.supplied_arguments}
        return self._target(**arguments, **self._call.keywords)

    def call_with_seed(self, seed: int, purpose: str, device: str, **available: Any) -> Any:
        """Activate and call the method, with `seed` and a generator `rng` for `purpose`."""
        with self.activate(derive_seed(seed, purpose, "global"), device):
            return self(**available, seed=seed, rng=create_rng(seed, purpose))

    def check_type(self, value: Any, *types: type) -> Any:
        """Return the method's return value `value`, or raise `RunError` if it has another type."""
        if not isinstance(value, types):
            raise RunError(
                f"{self.name} returned {type(value).__name__}. It must return {types[0].__name__}."
            )
        return value


@contextmanager
def _seed_global_generators(seed: int, device: str) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with fork_seeded_rng(seed, torch.device(device)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _intercept_process_exit() -> Iterator[None]:
    """Make `os._exit` raise `SystemExit`, except in a forked child such as a data loader's."""
    exit_process, process_id = os._exit, os.getpid()

    def raise_system_exit(status: int) -> None:
        if os.getpid() != process_id:
            exit_process(status)
        raise SystemExit(status)

    os._exit = raise_system_exit  # type: ignore[assignment]
    try:
        yield
    finally:
        os._exit = exit_process


@contextmanager
def _convert_exceptions() -> Iterator[None]:
    """Raise an unexpected exception as a `MethodError` that names its last line of user code."""
    try:
        yield
    except InputError, RunError, KeyboardInterrupt:
        raise
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not is_library_path(frame.filename)]
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            message = f"SystemExit: the code called exit({error.code!r}) before it had a result."
        if user_frames:
            message = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}: {message}"
        raise MethodError(message) from error
