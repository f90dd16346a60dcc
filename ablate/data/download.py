"""The rows of a stream that have arrived, kept until it is prepared, so that a failure or a kill loses none."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ablate.records.files import Stored

_ROWS_BETWEEN_MARKS = 10_000


class Bookmark(Stored):
    """Where the stream stood after some number of rows."""

    rows: int
    library: str  # the version of datasets, whose own format `state` is in
    state: dict[str, Any]


class Download:
    """Call `replay` first, and then `continuing`. The caller holds the cache's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows = 0  # so far
        self._size = 0  # of those rows in the file
        self._texts = folder / "rows.jsonl"
        self._bookmark = folder / "bookmark.json"

    def replay(self) -> Iterator[str]:
        """The texts that arrived before, up to a line that a kill has torn."""
        if not self._texts.exists():
            return
        with self._texts.open("rb") as file:
            for line in itertools.takewhile(lambda line: line.endswith(b'"\n'), file):
                self.rows, self._size = self.rows + 1, self._size + len(line)
                yield json.loads(line)

    @contextmanager
    def continuing(self, stream: Any) -> Iterator[tuple[Iterator[object], Callable[[str], None]]]:
        """The stream's further records, and a function that keeps the text of each."""
        import datasets

        mark = Bookmark.read(self._bookmark) if self._bookmark.exists() else None
        passed = 0
        if mark and mark.rows <= self.rows and mark.library == datasets.__version__:
            stream.load_state_dict(mark.state)
            passed = mark.rows
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._texts.open("a", encoding="utf-8") as file:
            file.truncate(self._size)

            def keep(text: str) -> None:
                file.write(json.dumps(text, ensure_ascii=False) + "\n")
                self.rows += 1
                if self.rows % _ROWS_BETWEEN_MARKS == 0:
                    file.flush()
                    here = Bookmark(rows=self.rows, library=datasets.__version__, state=stream.state_dict())
                    here.write(self._bookmark)

            yield itertools.islice(stream, self.rows - passed, None), keep
