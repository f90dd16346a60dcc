"""What a published model's own files say about its special tokens. It travels to imports, runs and exports."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ablate.records.files import Stored


class SpecialTokens(Stored):
    """special_tokens.json. docs/formats.md describes each key."""

    spellings: dict[str, str] = Field(default_factory=dict)
    further: list[str] = Field(default_factory=list)
    ids: dict[str, int | list[int] | None] = Field(default_factory=dict)
    generation: dict[str, Any] = Field(default_factory=dict)
    chat_template: str | dict[str, str] | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        path = folder / "special_tokens.json"
        return cls.read(path) if path.is_file() else None

    def write_into(self, folder: Path) -> None:
        self.write(folder / "special_tokens.json")

    @property
    def end_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        stated = self.generation.get("eos_token_id")
        if stated is None:
            stated = self.ids.get("eos_token_id")
        if stated is None:
            return []
        return list(stated) if isinstance(stated, list) else [stated]
