"""Progress output when stderr is not a terminal."""

import re

from ray_fair.core import progress as progress_module


def test_logs_only_completion_of_fast_work(capsys):
    with progress_module.track_progress("runs", 3) as advance:
        advance(1)
        advance(2)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert re.fullmatch(r"runs: 3/3 elapsed 0:00:\d\d remaining 0:00:00\n", captured.err)


def test_logs_a_line_per_interval(capsys, monkeypatch):
    monkeypatch.setattr(progress_module, "_LOG_INTERVAL_SECONDS", 0)
    with progress_module.track_progress("runs", 3) as advance:
        for _ in range(3):
            advance(1)
    counts = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert counts == ["1/3", "2/3", "3/3"]
