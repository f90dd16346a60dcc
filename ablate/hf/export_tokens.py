"""The tokenizer of an export, and the special tokens that its configs name."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.data.codecs import Codec
from ablate.records.special_tokens import SpecialTokens

log = logging.getLogger(__name__)

# Each has something that tokenizers treat differently: digits, case, spaces, composed letters, other scripts.
_SAMPLES = (
    "In 2023, 1234567 people paid $3.14 each. I'M sure they'd've said: \"so what?\"",
    " a space first,  two spaces,\ta tab\n\n\nand blank lines \r\n",
    "def f(x):\n    return {'a': [x ** 2]}  # naïve café, and cafe\u0301",
    "猫が好きです。你好，世界 Привет ﬁn ① 🙂",  # noqa: RUF001
)


@dataclass(frozen=True)
class ExportedTokens:
    codec: Codec | None
    own: SpecialTokens | None  # of the published model that this one is, or started from
    vocab_size: int
    is_trained_here: bool  # and so has seen the codec's separator at the start of each document

    @property
    def _separator(self) -> int | None:
        """Where the model knows it, and its own files do not take its place."""
        if self.codec is None or self.codec.separator >= self.vocab_size:
            return None
        return self.codec.separator if self.is_trained_here or not (self.own and self.own.end_ids) else None

    def config_ids(self) -> dict[str, Any]:
        ids: dict[str, Any] = {"bos_token_id": self._separator, "eos_token_id": self._separator, "pad_token_id": None}
        for name, stated in (self.own.ids if self.own else {}).items():
            if stated is not None and self._are_known(stated):
                ids[name] = stated
        return ids

    def _are_known(self, ids: int | list[int]) -> bool:
        return all(0 <= token < self.vocab_size for token in (ids if isinstance(ids, list) else [ids]))

    def write_generation_config(self, folder: Path) -> None:
        """Generation stops at the model's own end tokens, and at the separator that it was trained with."""
        ends = [*(self.own.end_ids if self.own else []), self._separator]
        ends = [token for token in dict.fromkeys(ends) if token is not None and self._are_known(token)]
        values = self.config_ids() | (self.own.generation if self.own else {})
        values["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
        stated = {key: value for key, value in values.items() if value is not None and not key.startswith("_")}
        (folder / "generation_config.json").write_text(json.dumps(stated, indent=2) + "\n", encoding="utf-8")
        if self.codec and not ends:
            log.warning("The model names no end token, so generation will not stop by itself.")

    def write_tokenizer(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast

        if self.codec is None:
            return
        library = self._library(self.codec)
        special = self.own or SpecialTokens()
        named: dict[str, Any] = {}
        if self._separator is not None:
            named = dict.fromkeys(["bos_token", "eos_token"], library.id_to_token(self._separator))
        # transformers would give a spelling that the tokenizer lacks a new id, which the model does not know.
        named |= {name: token for name, token in special.spellings.items() if library.token_to_id(token) is not None}
        if further := [token for token in special.further if library.token_to_id(token) is not None]:
            named["extra_special_tokens"] = further
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=library, chat_template=special.chat_template, **named)
        tokenizer.save_pretrained(folder)

    def _library(self, codec: Codec) -> Any:
        from tokenizers.processors import TemplateProcessing

        if not self.is_trained_here:
            return codec.as_published()
        library = codec.as_library()
        spelling = library.id_to_token(codec.separator)
        # Under a name of our own, since a template cannot hold a spelling with a colon or a space.
        start = {"id": "start", "ids": [codec.separator], "tokens": [spelling]}
        library.post_processor = TemplateProcessing("start $A", "start $A start:1 $B:1", [start])
        return library

    def difference_in(self, folder: Path) -> str | None:
        """How the tokenizer that transformers loads from the folder departs from the model's own."""
        from transformers import AutoTokenizer

        if self.codec is None:
            return None
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        library = self._library(self.codec)
        for text in _SAMPLES:
            ours = self.codec.encode([text]).tolist() if self.is_trained_here else library.encode(text).ids
            if (theirs := loaded(text).input_ids) != ours:
                return (
                    f"transformers loads its tokenizer as {type(loaded).__name__}, which gives other ids: "
                    f"{len(theirs)} for {text[:24]!r} and what follows, where the model's own gives {len(ours)}"
                )
        return None
