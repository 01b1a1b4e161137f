"""The `ray-fair` command: parse the arguments, run a handler and return the exit status."""

import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from ray_fair.cli.parser import build_parser
from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import redact_credentials

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_PATH_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    log = logging.getLogger("ray_fair")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        # The handler is imported lazily, so that --help loads no library.
        exit_status: int | None = pkgutil.resolve_name(arguments.handler)(arguments)
        sys.stdout.flush()
        return exit_status or 0
    except (InputError, RunError) as error:
        log.error(f"Error: {error}")
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE
    except KeyboardInterrupt:
        log.error("Interrupted. Run the same command again to continue.")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, closed stdout. Redirect it, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        log.error(f"Error: {redact_credentials(str(error))}")
        return EXIT_BAD_INPUT if isinstance(error, _PATH_ERRORS) else EXIT_FAILURE
