"""`data=hub`: a dataset that the datasets library reads, from the hub or from a folder."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from ablate.data.download import Download
from ablate.data.files import stamp
from ablate.data.finding import find_files, is_saved_dataset
from ablate.data.sources import Document, TextSource, document_in
from ablate.errors import UsageError
from ablate.paths import user_path
from ablate.records.files import remove
from ablate.spec import digest

log = logging.getLogger(__name__)


class Hub(TextSource, kind="hub"):
    name: str | None = None
    subset: str | None = None
    revision: str | None = None
    split: str = "train"
    val_split: str | None = None
    field: str = "text"
    max_tokens: int = Field(ge=1)
    # The budget is taken in bytes, so that every tokenizer gets the same text.
    bytes_per_token: float = Field(default=5.0, gt=0)

    @model_validator(mode="after")
    def _checked(self) -> Self:
        return self._one_validation("val_split")

    @property
    def label(self) -> str:
        return f"data.name={self.name}"

    def files(self) -> tuple[list[Path], list[Path]]:
        if not self.name:
            raise UsageError("data=hub needs data.name=OWNER/DATASET, or the folder of a dataset.")
        return find_files("data.name", self.name) if user_path(self.name).is_dir() else [], []

    def documents(self, files: list[Path]) -> Iterator[Document]:
        room = 1 if self.val_split else 1 - self.held_out
        return self._up_to(self.split, self.max_tokens * self.bytes_per_token / room)

    def validation_documents(self, files: list[Path]) -> Iterator[Document] | None:
        return self._up_to(self.val_split, self.max_tokens * self.bytes_per_token) if self.val_split else None

    def on_prepared(self) -> None:
        for split in filter(None, [self.split, self.val_split]):
            remove(self._download(split).folder)

    def _download(self, split: str) -> Download:
        """The budget is no part of its name, so what has arrived serves any budget."""
        stamps = [stamp(file) for file in self.files()[0]]
        name = digest(self.name, self.subset, self.revision, split, self.field, stamps)[:16]
        return Download(self.cache / "downloads" / name)

    def _up_to(self, split: str, budget: float) -> Iterator[Document]:
        download, taken = self._download(split), 0
        try:
            for text in itertools.chain(download.replay(), self._arriving(split, download)):
                yield [text]
                taken += len(text.encode())
                if taken >= budget:
                    return
        except UsageError as error:
            if not taken:
                raise
            kept = f"The {download.rows:,} rows that arrived are kept, and the same command goes on from there."
            if split == self.split and (enough := int(self.max_tokens * taken / budget)):
                kept += f" To train on them alone, set data.max_tokens={enough}."
            raise UsageError(f"{error}\n{kept}") from None

    def _arriving(self, split: str, download: Download) -> Iterator[str]:
        """The texts after those that the download has."""
        if download.rows:
            log.info(f"Going on after the {download.rows:,} rows of {split} that had arrived.")
        try:
            rows = self._open(split)
            with download.continuing(rows) as (records, keep):
                for record in records:
                    (text,) = document_in(record, self.field, f"{self.label}, row {download.rows + 1} of {split}")
                    keep(text)
                    yield text
        except UsageError:
            raise
        except Exception as error:  # `datasets` has no common base for a bad name, split, file or connection
            raise UsageError(f"{self.label} could not be streamed: {type(error).__name__}: {error}") from None

    def _open(self, split: str) -> Any:
        """A `datasets.IterableDataset`."""
        import datasets

        path = user_path(str(self.name))
        if not is_saved_dataset(path):
            return datasets.load_dataset(str(path), self.subset, split=split, revision=self.revision, streaming=True)
        for key in ("subset", "revision"):
            if getattr(self, key) is not None:
                raise UsageError(f"{self.label} was written by save_to_disk, so it has no {key}. Set data.{key}=null.")
        saved = datasets.load_from_disk(str(path))
        splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
        if split not in splits:
            raise UsageError(f"{self.label} has no split {split!r}. Its splits are: {', '.join(splits)}.")
        return splits[split].with_format(None).to_iterable_dataset()
