"""The `train.*` keys."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ablate.errors import UsageError
from ablate.spec import Spec


class Training(Spec):
    steps: int = Field(ge=1)
    batch_size: int = Field(ge=1)
    micro_batch_size: int | None = Field(default=None, ge=1)
    seq_len: int = Field(ge=2, le=2**20)
    grad_clip: float | None = Field(default=1.0, gt=0)
    eval_every: int | None = Field(default=None, ge=1)
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    cuda_graphs: Literal["auto"] | bool = "auto"
    parallel: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    checkpoint_every: int | None = Field(default=None, ge=1)
    checkpoint_minutes: float | None = Field(default=None, gt=0)
    keep_checkpoints: Annotated[int, Field(ge=0)] | Literal["all"] = 0

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.seq_len

    def check_ranks(self, ranks: int) -> None:
        if self.batch_size % ranks:
            raise UsageError(f"train.batch_size={self.batch_size} does not divide among {ranks} ranks.")

    def micro_batch(self, ranks: int) -> int:
        return min(self.micro_batch_size or self.batch_size, self.batch_size // ranks)
