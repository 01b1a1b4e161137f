"""The rate limit on saving checkpoints."""

from types import SimpleNamespace

import pytest

from ray_fair.training.checkpoints import Checkpointer


@pytest.mark.parametrize(
    ("save_seconds", "is_phase_end", "expected_interval"),
    [(0.1, False, 60), (10, False, 200), (0.1, True, 2), (10, True, 200)],
)
def test_interval_depends_on_the_save_duration(
    save_seconds, is_phase_end, expected_interval, monkeypatch
):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(
        "ray_fair.training.checkpoints.time", SimpleNamespace(monotonic=lambda: clock.seconds)
    )

    def save_checkpoint(state):
        clock.seconds += save_seconds

    checkpointer = Checkpointer(SimpleNamespace(save_checkpoint=save_checkpoint))
    checkpointer.save({})
    clock.seconds = save_seconds + 0.99 * expected_interval
    assert not checkpointer.is_due(is_phase_end=is_phase_end)
    clock.seconds = save_seconds + 1.01 * expected_interval
    assert checkpointer.is_due(is_phase_end=is_phase_end)
