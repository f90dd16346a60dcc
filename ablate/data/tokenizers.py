"""The `tokenizer` group."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from ablate.data.codecs import ByteCodec, Codec, LibraryCodec
from ablate.data.files import open_text
from ablate.data.text import SplitText, passages, preparing
from ablate.errors import UsageError
from ablate.paths import user_path
from ablate.records.files import write_text
from ablate.spec import Option, digest

log = logging.getLogger(__name__)


class Tokenizer(Option, group="tokenizer"):
    @abstractmethod
    def build(self, text: SplitText | None, cache: Path) -> Codec:
        """`text` is None where the data is tokens already."""

    def vocabulary(self, cache: Path) -> tuple[int, int]:
        """The vocabulary's size and its separator."""
        codec = self.build(None, cache)
        return codec.vocab_size, codec.separator


class Bytes(Tokenizer, kind="bytes"):
    def build(self, text: SplitText | None, cache: Path) -> Codec:
        return ByteCodec()


class Pretrained(Tokenizer, kind="pretrained"):
    name: str | None = None
    separator: str | None = None

    def build(self, text: SplitText | None, cache: Path) -> Codec:
        if not self.name:
            raise UsageError("tokenizer=pretrained needs tokenizer.name=OWNER/MODEL, or a path to a tokenizer.json.")
        path = user_path(self.name)
        if path.exists() or path.suffix.lower() == ".json" or self.name.startswith(("/", ".", "~")):
            with open_text(path / "tokenizer.json" if path.is_dir() else path, "utf-8") as file:
                return LibraryCodec(file.read(), self.name, self.separator)
        # A copy in the cache lets a cluster's nodes do without the network.
        return LibraryCodec(_kept(cache, digest("hub", self.name), self._download), self.name, self.separator)

    def _download(self) -> str:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(str(self.name), "tokenizer.json")).read_text(encoding="utf-8")
        except Exception as error:  # a bad name, a gated model and no connection have no common base
            reason = str(error).strip().splitlines()[0]
            raise UsageError(
                f"tokenizer {self.name} is no file, and the hub gave no tokenizer.json: {reason}"
            ) from None


class BytePairs(Tokenizer, kind="bpe"):
    """Byte-level BPE with GPT-2's word splitting, trained on the training split. Sennrich et al. 2016."""

    vocab_size: int = Field(ge=257, le=2**22)  # the bytes and the separator come first
    train_bytes: int = Field(default=100_000_000, ge=1024)

    def build(self, text: SplitText | None, cache: Path) -> Codec:
        if text is None:
            raise UsageError("tokenizer=bpe is trained on text. For data=tokens, name the tokenizer that made them.")
        json = _kept(cache, digest(self.dump(neutral=False), text.meta.hash), lambda: self._train(text))
        return LibraryCodec(json, "tokenizer=bpe")

    def vocabulary(self, cache: Path) -> tuple[int, int]:
        return self.vocab_size, 0

    def _train(self, text: SplitText) -> str:
        from tokenizers import Tokenizer as Library
        from tokenizers import decoders, models, pre_tokenizers, trainers

        log.info(f"Training a vocabulary of {self.vocab_size:,}.")
        tokenizer = Library(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        trainer = trainers.BpeTrainer(
            vocab_size=self.vocab_size, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
        )
        # The trainer needs a hundred times the size of each text that it holds.
        sample = passages(text.train, self.train_bytes, count=max(1, self.train_bytes >> 18))
        tokenizer.train_from_iterator(
            (passage[i : i + 2**14] for passage in sample for i in range(0, len(passage), 2**14)), trainer
        )
        if (reached := tokenizer.get_vocab_size()) < self.vocab_size:
            raise UsageError(f"tokenizer.vocab_size={self.vocab_size} is more than this text has: at most {reached}.")
        return str(tokenizer.to_str())


def _kept(cache: Path, key: str, make: Callable[[], str]) -> str:
    path = cache / "tokenizers" / f"{key[:16]}.json"
    if not path.exists():
        with preparing(cache):
            if not path.exists():
                write_text(path, make())
    return path.read_text(encoding="utf-8")
