"""How a trained model does past the length that it was trained at."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.corpus import Corpus
from ablate.data.tasks import IGNORE, Batch, Task
from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.rope import Rope
from ablate.model.transformer import Transformer
from ablate.store.run import Curve

TIMES = 8
_BUCKETS = 4  # in each training length
_MOST_LENGTHS = 64  # of text, in training lengths
_TOKENS_AT_ONCE = 8192


def rescaled(architecture: Architecture, scaling: str, times: int) -> Architecture:
    position = architecture.position
    if scaling == "none":
        return architecture
    if not isinstance(position, Rope) or position.scaling != "none":
        has = "is rescaled already" if isinstance(position, Rope) else "has no RoPE to rescale"
        raise UsageError(f"--rope {scaling}: position={position.kind} of this run {has}.")
    context = {"original_context": architecture.seq_len} if scaling in ("yarn", "llama3") else {}
    changes = {"scaling": scaling, "factor": float(times), **context}
    return Architecture.parse(architecture.dump() | {"position": position.dump() | changes})


def reach(architecture: Architecture, times: int) -> int:
    return architecture.seq_len * (times if architecture.position.extrapolates else 1)


def check_enough_text(corpus: Corpus, architecture: Architecture, times: int) -> None:
    """Text that came round again within one context would be copied, and not predicted."""
    length = reach(architecture, times)
    if not corpus.task and len(corpus.val) < length + architecture.seq_len:
        raise UsageError(
            f"The validation text has {len(corpus.val):,} tokens, too few for a context of {length:,}. "
            "It takes a run with a larger data.val_bytes."
        )


def evaluate(model: Transformer, corpus: Corpus, times: int) -> Curve:
    seq_len = model.architecture.seq_len
    length = reach(model.architecture, times)
    check_enough_text(corpus, model.architecture, times)
    curve = _by_distance(model, corpus.task, length) if corpus.task else _by_position(model, corpus, length)
    if length < seq_len * times:
        curve.note = f"position={model.architecture.position.kind} cannot extrapolate past its {seq_len} positions."
    return curve


def _by_position(model: Transformer, corpus: Corpus, length: int) -> Curve:
    """Windows slide around a ring of text by one bucket, so that every bucket scores the very same tokens."""
    seq_len = model.architecture.seq_len
    bucket = seq_len // next(n for n in (_BUCKETS, 2, 1) if seq_len % n == 0)
    size = min(len(corpus.val) // seq_len, max(_MOST_LENGTHS, length // seq_len + 1)) * seq_len
    places = (np.arange(0, size, bucket)[:, None] + np.arange(length + 1)) % size
    tokens = corpus.val.astype(np.int64)[places]
    scored = corpus.scored[places]
    nats = np.zeros(length)
    for losses, _ in token_losses(model, (tokens[:, :-1], np.where(scored, tokens, IGNORE)[:, 1:])):
        nats += losses.sum(0).cpu().numpy()
    loss = nats.reshape(-1, bucket).sum(1) / scored[:, 1:].sum(0).reshape(-1, bucket).sum(1)
    ends = list(range(bucket, length + 1, bucket))
    inside = seq_len // bucket
    beyond = float(loss[inside:].mean()) if length > seq_len else None
    return Curve(x_name="position", y_name="loss", x=ends, y=loss.tolist(), trained_to=seq_len, beyond=beyond)


def _by_distance(model: Transformer, task: Task, length: int) -> Curve:
    seq_len = model.architecture.seq_len
    besides = task.length - task.distance
    least = getattr(task, "span", 1)
    distances = sorted({task.distance, *map(int, np.geomspace(least, length - besides, 12).round())})
    accuracy: list[float | None] = []
    for distance in distances:
        further = task.model_copy(update={"distance": distance})
        tokens, targets = further.batch(distance, 128, max(seq_len, further.length))
        right_answers = sum(int(right.sum()) for _, right in token_losses(model, (tokens, targets)))
        answers = int((targets != IGNORE).sum())
        accuracy.append(right_answers / answers)
    return Curve(x_name="distance", y_name="accuracy", x=distances, y=accuracy, trained_to=task.distance)


@torch.no_grad()
def token_losses(model: Transformer, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Each position's loss, and whether its target was the likeliest token."""
    all_tokens, all_targets = (torch.tensor(array, device=model.embedding.weight.device) for array in batch)
    rows = max(1, _TOKENS_AT_ONCE // all_tokens.shape[1])
    for tokens, targets in zip(all_tokens.split(rows), all_targets.split(rows), strict=True):
        losses, right = [], []
        pieces = model.stream(tokens).flatten(0, 1).split(1024), targets.flatten().split(1024)
        for stream, wanted in zip(*pieces, strict=True):
            logits = model.logits(stream)
            losses.append(F.cross_entropy(logits, wanted, ignore_index=IGNORE, reduction="none"))
            right.append(logits.argmax(-1) == wanted)
        yield torch.cat(losses).view_as(targets), torch.cat(right).view_as(targets)
