from dataclasses import replace

import pytest

from ray_fair.spaces.space import load_space
from ray_fair.tracking.recorder import Recorder
from tests.tracking.factories import make_result


@pytest.fixture
def space(write_space):
    return load_space(write_space())


@pytest.fixture
def record_runs(paths, space):
    """A function that records runs, or `(run, result)` pairs, as one command does."""

    def record_items(*items, destination=paths, **space_fields):
        recorder = Recorder(destination, replace(space, **space_fields))
        recorder.record_runs(i if isinstance(i, tuple) else (i, make_result()) for i in items)
        recorder.update_configurations()

    return record_items
