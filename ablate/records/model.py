"""An imported model's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.records.files import Stored


class ModelRecord(Stored):
    """model.json. docs/formats.md describes each key."""

    source: str
    family: str
    architecture: dict[str, Any]


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer.json"

    def exists(self) -> bool:
        return (self.path / "model.json").is_file()

    def record(self) -> ModelRecord:
        return ModelRecord.read(self.path / "model.json")

    def write_record(self, record: ModelRecord) -> None:
        record.write(self.path / "model.json")
