"""A whole run's spec, and the job that it makes together with its data."""

import functools
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ablate.data.corpus import Corpus
from ablate.data.sources import Source
from ablate.data.tokenizers import Tokenizer
from ablate.model.architecture import Architecture, Design
from ablate.model.patterns import Custom, hiding
from ablate.plugins import Plugin, used_by
from ablate.records.run import RunRecord
from ablate.records.store import Found, Store
from ablate.spec import digest, flatten
from ablate.tracking import Wandb
from ablate.train.fork import Fork
from ablate.train.optimizers import Optimizer
from ablate.train.origin import Origin
from ablate.train.schedules import Schedule
from ablate.train.settings import Training

log = logging.getLogger(__name__)

# Keys, and groups of keys, that leave the result of training as it is.
BOOKKEEPING = (
    "output_dir",
    "label",
    "stale",
    "measure",
    "wandb",
    "data.cache_dir",
    "train.micro_batch_size",
    "train.eval_every",
    "train.probe_every",
    "train.device",
    "train.cuda_graphs",
    "train.parallel",
    "train.activation_checkpointing",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
)
# `size` and `preset` only name other keys' values, and the data and first weights enter by their hashes.
_NOT_IDENTITY = (*BOOKKEEPING, "size", "preset", "data", "tokenizer", "init_from")
_MEASURED_AS = {"long_context": "long_context_loss", "decode": "decode_tokens_per_s"}


def within(key: str, groups: tuple[str, ...]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


class RunSpec(Design):
    optimizer: Optimizer
    schedule: Schedule
    data: Source
    tokenizer: Tokenizer
    train: Training
    wandb: Wandb
    size: str
    preset: str
    seed: int = Field(ge=0, lt=2**63)
    output_dir: str = Field(min_length=1)
    label: str | None = None
    stale: Literal["retrain", "reuse"] = "retrain"
    init_from: str | None = Field(default=None, min_length=1)
    measure: tuple[Literal["long_context", "decode"], ...] = ()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.schedule.warmup_steps(self.train.steps) > self.train.steps:
            raise ValueError(
                f"schedule.warmup={self.schedule.warmup:g} is longer than train.steps={self.train.steps}, "
                "so the rate would never reach optimizer.lr. A warmup below 1 is a fraction of the run."
            )
        if self.train.parallel == "fsdp" and self.optimizer.kind == "muon":
            raise ValueError(
                "train.parallel=fsdp shards each matrix, and optimizer=muon then gives other results than "
                "on one device. Use train.parallel=ddp."
            )
        if isinstance(self.pattern, Custom) and self.pattern.window and not self.init_from:
            hiding("window", self.pattern.window, self.train.seq_len)
        self.sized(2, self.train.seq_len, 0)
        return self

    @property
    def root(self) -> Path:
        return Path(self.output_dir).expanduser().absolute()

    def numerics(self) -> dict[str, Any]:
        """What decides the result besides the data, without the fields that are at their neutral value."""
        values = dict(flatten(self.dump(neutral=False)))
        # A trick whose fields are all neutral is still switched on.
        values |= {f"stability.{name}": True for name, trick in self.stability if trick is not None}
        return {key: value for key, value in values.items() if not within(key, _NOT_IDENTITY)}


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    corpus: Corpus
    overrides: tuple[str, ...]
    label: str
    origin: Origin | None = None  # what `init_from` names
    fork: Fork | None = None
    vocab_size: int | None = None  # the model's, where it is larger than the tokenizer's

    @functools.cached_property
    def architecture(self) -> Architecture:
        vocab_size = self.vocab_size or self.corpus.vocab_size
        return self.spec.sized(vocab_size, self.spec.train.seq_len, self.corpus.separator)

    @functools.cached_property
    def hash(self) -> str:
        more: dict[str, object] = {"plugins": sorted(it.hash for it in self.plugins)}
        more["weights"] = self.origin and self.origin.hash
        if self.fork:  # which is often made only to look more closely, so here what is recorded counts
            recorded = self.spec.train.model_dump(include={"probe_every", "checkpoint_every", "keep_checkpoints"})
            more["parent"] = self.fork.parent.model_dump(exclude={"folder"}) | recorded
        return digest(self.spec.numerics() | {key: it for key, it in more.items() if it}, self.corpus.hash)[:12]

    @property
    def plugins(self) -> list[Plugin]:
        return used_by(dict(self.spec).values())

    @property
    def epochs(self) -> float:
        return 0.0 if self.corpus.task else self.spec.train.tokens / len(self.corpus.train)

    def find(self, store: Store) -> Found | None:
        return store.find(self.hash, code_hash(), reuse_stale=self.spec.stale == "reuse")

    def is_done(self, store: Store) -> bool:
        found = self.find(store)
        return found is not None and self.is_met_by(found[1])

    def is_met_by(self, record: RunRecord) -> bool:
        return record.done and not self.unmeasured(record)

    def unmeasured(self, record: RunRecord) -> list[str]:
        wanted = dict.fromkeys(self.spec.measure if record.status == "finished" else ())
        return [name for name in wanted if _MEASURED_AS[name] not in record.measures]

    def stale_notice(self, store: Store) -> str | None:
        """What to tell the user if this run exists only as other code made it."""
        found, siblings = self.find(store), store.siblings(self.hash)
        if found and found[1].code != code_hash():
            return f"{found[0].path} is stale (other model or training code made it), and is reused."
        if siblings and not found:
            return (
                f"{siblings[0][0].path} is stale: other model or training code made it. It is kept, and the "
                "run is trained anew beside it. stale=reuse would accept it."
            )
        return None


@functools.cache
def code_hash() -> str:
    """Of the source that can change a result."""
    package = Path(__file__).parent.parent
    files = sorted(file for part in ("model", "data", "train") for file in (package / part).rglob("*.py"))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:12]
