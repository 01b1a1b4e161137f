"""Rate-limited saving of checkpoints."""

import time

from ray_fair.core.stages import Arrays, StageContext

_SECONDS_BETWEEN_SAVES = 60
_MIN_INTERVAL_TO_SAVE_RATIO = 20
"""The minimum ratio of the time between two saves to the duration of the previous save."""


class Checkpointer:
    """Saves checkpoints to `context`, and limits the fraction of time that saving takes."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._saved_at, self._save_seconds = time.monotonic(), 0.0

    def is_due(self, *, is_phase_end: bool = False) -> bool:
        """Return whether enough time has passed since the previous save.

        Args:
            is_phase_end: True at the end of a training phase, where `_SECONDS_BETWEEN_SAVES` does
                not apply.
        """
        min_interval_seconds = 0 if is_phase_end else _SECONDS_BETWEEN_SAVES
        elapsed_seconds = time.monotonic() - self._saved_at
        return elapsed_seconds >= max(
            min_interval_seconds, _MIN_INTERVAL_TO_SAVE_RATIO * self._save_seconds
        )

    def save(self, state: Arrays) -> None:
        """Write `state` as the checkpoint, and record how long that took."""
        started_at = time.monotonic()
        self._context.save_checkpoint(state)
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started_at
