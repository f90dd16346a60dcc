from types import SimpleNamespace

import pytest

from ablate.records.listing import Listed
from ablate.sweep import board


@pytest.mark.parametrize(("finished", "expected"), [({}, "1m05s"), ({"done": 40}, "2m05s")])
def test_the_time_left_counts_a_larger_run_for_more(finished, expected, monkeypatch):
    """A run of size 1 takes 20 s, with 10 s to go. Two of size 3 wait, and two run at a time."""
    runs = {"small": Listed("small", "running", record=SimpleNamespace(tokens=2000))}
    runs |= {key: Listed(key, "finished", record=SimpleNamespace(seconds=it)) for key, it in finished.items()}
    runs |= {key: Listed(key, "queued") for key in ("deep", "wide")}
    monkeypatch.setattr(board, "describe", lambda run: {"seconds_left": 10, "tokens_per_s": 100})
    monkeypatch.setattr(board, "_PLAIN_EVERY_S", 0)
    lines = []
    monkeypatch.setattr(board.log, "info", lines.append)
    board.Board(runs, {"small": 1, "done": 1, "deep": 3, "wide": 3}, 2).refresh()
    assert lines[-1].endswith(f"about {expected} left")
