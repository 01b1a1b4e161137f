"""The exceptions that the command line prints as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, key or file is invalid. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A stage or run started, but failed to produce a result. The message states the cause."""


class MethodError(RunError):
    """A user's code raised an exception, which is the `__cause__` of this one."""


class StoreError(RunError):
    """Reading from or writing to the store's disk or bucket failed."""


def suggest_name(name: str, options: Iterable[str], fallback: str = "") -> str:
    """Return a sentence that suggests the option closest to `name`.

    If no option is close, return `fallback`, or else a sentence that lists all `options`.
    """
    option_by_casefold = {option.casefold(): option for option in options}
    matches = difflib.get_close_matches(name.casefold(), option_by_casefold, n=1)
    if matches:
        return f"Did you mean {option_by_casefold[matches[0]]}?"
    option_list = ", ".join(option_by_casefold.values())
    return fallback or (f"Choose from: {option_list}." if option_by_casefold else "")
