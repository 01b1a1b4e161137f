"""Raise audit events for `torch.save` and for reads of `os.environ`, which raise none."""

import os
import sys
from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ray_fair.plugins.packages import is_library_path

SAVE_EVENT, GETENV_EVENT = "ray_fair.save", "ray_fair.getenv"
_ACCESSORS = ("getenv", "Mapping.get", "Mapping.__contains__", "MutableMapping.setdefault")


class _AuditedEnviron(os._Environ):
    """Raises `GETENV_EVENT` when user code looks up a variable by name."""

    _keys_call_site: tuple[int, int] | None = None

    def keys(self) -> KeysView[str]:
        # `dict(os.environ)` calls this, and then reads every variable in the same instruction.
        frame = sys._getframe(1)
        self._keys_call_site = id(frame.f_code), frame.f_lasti
        return super().keys()

    def __getitem__(self, key: str) -> str:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_qualname in _ACCESSORS:
            frame = frame.f_back
        is_copy = (id(frame.f_code), frame.f_lasti) == self._keys_call_site
        if isinstance(key, str) and not (is_copy or is_library_path(frame.f_code.co_filename)):
            sys.audit(GETENV_EVENT, key)
        return super().__getitem__(key)


@contextmanager
def raise_audit_events() -> Iterator[None]:
    """Raise `SAVE_EVENT` with a path and `GETENV_EVENT` with a name inside the block."""
    import torch

    save, environ, environ_type = torch.save, os.environ, type(os.environ)

    @wraps(save)
    def save_with_event(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            sys.audit(SAVE_EVENT, f)
        save(obj, f, *args, **kwargs)

    torch.save, environ.__class__ = save_with_event, _AuditedEnviron
    try:
        yield
    finally:
        environ.__class__ = environ_type
        # `ProcessSnapshot` reverts a replacement by the user's code.
        if torch.save is save_with_event:
            torch.save = save
