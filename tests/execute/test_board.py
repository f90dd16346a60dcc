from types import SimpleNamespace

import pytest

from ablate.execute import board
from ablate.store.inventory import Listed


@pytest.mark.parametrize(
    ("finished", "expected"),
    [
        pytest.param([], "25 s to 1 min 5 s", id="by the run in progress"),
        pytest.param(
            [(1, 0, 40)], "45 s to 2 min 5 s", id="a size not timed takes from as long to three times as long"
        ),
        pytest.param([(1, 0, 40), (3, 0, 60)], "1 min 5 s", id="by runs of the same size"),
        pytest.param([(1, 0, 40), (6, 0, 80)], "45 s to 1 min 25 s", id="by the nearest size, which is larger"),
        pytest.param([(3, 100, 60), (3, 4, 60)], "1 min 9 s", id="compiling is not repeated"),
    ],
)
def test_the_time_left(finished, expected, monkeypatch):
    """A run of size 1 takes 20 s, with 10 s to go. Two of size 3 wait, and two run at a time."""
    runs = {"small": Listed("small", "running", record=SimpleNamespace(tokens=2000))}
    runs |= {key: Listed(key, "queued") for key in ("deep", "wide")}
    work = {"small": 1, "deep": 3, "wide": 3}
    for key, (size, startup, training) in zip("ab", finished, strict=False):
        record = SimpleNamespace(seconds=startup + training, startup_seconds=startup)
        runs[key], work[key] = Listed(key, "finished", record=record), size
    monkeypatch.setattr(board, "describe", lambda run: {"seconds_left": 10, "tokens_per_s": 100})
    monkeypatch.setattr(board, "_PLAIN_EVERY_S", 0)
    lines = []
    monkeypatch.setattr(board.log, "info", lines.append)
    board.Board(runs, work, 2).refresh()
    assert lines[-1].endswith(f"about {expected} left")
