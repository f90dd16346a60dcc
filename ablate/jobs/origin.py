"""Trained weights to start from, and fitting them to the model that goes on with them."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ablate.data.tokenizers import Tokenizer
from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.kernels.base import Hardware
from ablate.model.transformer import Transformer
from ablate.records.special_tokens import SpecialTokens
from ablate.spec import digest


@dataclass(frozen=True, eq=False)
class Origin:
    """A finished run or a published model. All but its architecture is read only when it is called for."""

    name: str
    architecture: Architecture
    files: Callable[[], list[Path]]
    weights: Callable[[], dict[str, Tensor]]
    tokenizer: Callable[[], Tokenizer | None]
    special_tokens: Callable[[], SpecialTokens | None]  # of the published model that it is, or that it started from
    is_run: bool = False

    @functools.cached_property
    def hash(self) -> str:
        return self._hash_now()

    def _hash_now(self) -> str:
        return digest([_hash_of(file, file.stat().st_mtime_ns) for file in self.files()])[:16]

    def model(self, architecture: Architecture | None = None, kernel: str | None = None) -> Transformer:
        """The model, on the CPU and in evaluation mode."""
        architecture = architecture or self.architecture
        kernel = kernel or architecture.kernel(Hardware(), wanted="auto")
        # A part that is not static may hold tensors that are not stored, so it cannot be built without values.
        with torch.device("meta" if architecture.is_static() else "cpu"):
            model = Transformer(architecture, kernel)
        try:
            model.load_state_dict(self.weights(), assign=True)
        except RuntimeError as error:
            raise UsageError(f"The weights of {self.name} do not fit its config: {error}") from None
        return model.eval()

    def load_into(self, model: Transformer) -> None:
        model.load_state_dict(self._fitted(self.weights(), model), strict=False)
        if self.hash != self._hash_now():
            raise UsageError(f"init_from={self.name} has changed since this command read it. Run the command again.")

    def differences(self, architecture: Architecture) -> tuple[list[str], list[str]]:
        """The parameters that would start afresh, and those left unused. Refuses what cannot be fitted."""
        with torch.device("meta"):
            theirs = Transformer(self.architecture, "dense").state_dict()
            model = Transformer(architecture, "dense")
        self._fitted(theirs, model)
        ours = model.state_dict()
        unused = [name for name in theirs if name not in ours and not _PER_HEAD_NORM.fullmatch(name)]
        return [name for name in ours if name not in theirs], unused

    def _fitted(self, weights: Mapping[str, Tensor], model: Transformer) -> dict[str, Tensor]:
        fitted, head = {}, self.architecture.model.head_width
        for name, wanted in model.state_dict().items():
            if (tensor := weights.get(name)) is None:
                continue
            if match := _PER_HEAD_NORM.fullmatch(name):
                mixer, index, leaf = match.groups()
                heads_before = len(weights[f"{mixer}.k.weight"]) // head
                heads_now = len(model.state_dict()[f"{mixer}.k.weight"]) // head
                merged = range(int(index) * heads_before // heads_now, (int(index) + 1) * heads_before // heads_now)
                tensor = torch.stack([weights[f"{mixer}.k_norm.{n}.{leaf}"] for n in merged]).mean(0)
            elif _OF_KV_HEADS.fullmatch(name) and len(tensor) > len(wanted) and not len(tensor) % len(wanted):
                if model.architecture.model.head_width == head:  # Ainslie et al. 2023: the mean of each group
                    tensor = tensor.unflatten(0, (len(wanted) // head, -1, head)).mean(1).flatten(0, 1)
            elif name.endswith("table.weight") and not model.architecture.position.extrapolates:
                if len(wanted) > len(tensor):
                    raise UsageError(
                        f"init_from={self.name} has learned {len(tensor)} positions, and train.seq_len={len(wanted)}."
                    )
                tensor = tensor[: len(wanted)]
            if tensor.shape != wanted.shape:
                raise UsageError(
                    f"init_from={self.name} does not fit these overrides: {name} is {tuple(tensor.shape)} there and "
                    f"{tuple(wanted.shape)} here. Of the shapes, only the key-value heads can change, to a divisor."
                )
            fitted[name] = tensor
        return fitted


_OF_KV_HEADS = re.compile(r".*\.(k|v|k_norm\.norm)\.(weight|bias)")
_PER_HEAD_NORM = re.compile(r"(.*)\.k_norm\.(\d+)\.(\w+)")


@functools.cache
def _hash_of(file: Path, modified: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
