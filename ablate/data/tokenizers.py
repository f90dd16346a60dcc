"""From text to token ids."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ablate.data.text import SEPARATOR, SplitText
from ablate.spec import Option


class Codec:
    """A tokenizer that is ready for use. Each document is encoded after one `separator`."""

    vocab_size: int
    separator: int
    hash: str

    @abstractmethod
    def encode(self, documents: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def training_tokens(self, text: SplitText) -> np.ndarray: ...


class Tokenizer(Option, group="tokenizer"):
    @abstractmethod
    def build(self, text: SplitText) -> Codec: ...


class Bytes(Tokenizer, kind="bytes"):
    def build(self, text: SplitText) -> Codec:
        return ByteCodec()


class ByteCodec(Codec):
    vocab_size, separator, hash = 256, SEPARATOR[0], "bytes"

    def encode(self, documents: Sequence[str]) -> np.ndarray:
        return np.frombuffer(b"".join(SEPARATOR + document.encode() for document in documents), np.uint8)

    def training_tokens(self, text: SplitText) -> np.ndarray:
        return np.memmap(text.train, np.uint8, mode="r")
