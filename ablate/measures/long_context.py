"""How a trained model does past the length that it was trained at."""

import bisect
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.tasks import IGNORE, Batch, Task
from ablate.data.validation import UNSCORED, Validation
from ablate.errors import UsageError
from ablate.model.architecture import Architecture
from ablate.model.rope import Rope
from ablate.model.transformer import Transformer
from ablate.store.run import Curve

TIMES = 8
_BUCKETS = 4  # in each training length
_PASSAGES = 16
_LENGTHS_IN_A_PASSAGE = 4  # at most, in training lengths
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


def check_enough_text(validation: Validation | None, architecture: Architecture, times: int) -> None:
    if validation:
        next(passages_for(validation, architecture.seq_len, reach(architecture, times)))


def evaluate(model: Transformer, scored: Validation | Task, times: int) -> Curve:
    seq_len = model.architecture.seq_len
    length = reach(model.architecture, times)
    curve = _by_distance(model, scored, length) if isinstance(scored, Task) else _by_position(model, scored, length)
    if length < seq_len * times:
        curve.note = f"position={model.architecture.position.kind} cannot extrapolate past its {seq_len} positions."
    return curve


def _by_position(model: Transformer, validation: Validation, length: int) -> Curve:
    """Windows slide over each passage by one bucket, so that every bucket scores the very same tokens."""
    seq_len = model.architecture.seq_len
    bucket = seq_len // next(n for n in (_BUCKETS, 2, 1) if seq_len % n == 0)
    nats = np.zeros(length)
    scored = 0
    for context, tokens, is_scored in passages_for(validation, seq_len, length):
        # In the first window the passage begins in the last bucket, and in the last it ends in the first.
        after = (0, length + -len(tokens) % bucket)
        inputs = np.pad(np.concatenate([context, tokens]), after)
        targets = np.pad(np.where(is_scored, tokens, IGNORE), (length, after[1]), constant_values=IGNORE)
        places = np.arange(bucket - 1, length + len(tokens) - 1, bucket)[:, None] + np.arange(length)
        for losses, _ in token_losses(model, (inputs[places], targets[places + 1])):
            nats += losses.sum(0).cpu().numpy()
        scored += int(is_scored.sum())
    loss = nats.reshape(-1, bucket).sum(1) / scored
    ends = list(range(bucket, length + 1, bucket))
    inside = seq_len // bucket
    beyond = float(loss[inside:].mean()) if length > seq_len else None
    return Curve(
        x_name="position",
        y_name="loss",
        x=ends,
        y=loss.tolist(),
        trained_to=seq_len,
        beyond=beyond,
        scored_on=validation.hash,
    )


def passages_for(validation: Validation, seq_len: int, length: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The starts of evenly spaced stretches: `length` tokens of real context, the tokens, and which are scored."""
    most = _LENGTHS_IN_A_PASSAGE * seq_len
    usable = [stretch for stretch in validation.stretches if (stretch.pieces[:most] != UNSCORED).any()]
    first = bisect.bisect(usable, False, key=lambda stretch: len(validation.context(stretch.start, length)) == length)
    usable = usable[first:]
    if not usable:
        raise UsageError(
            f"The held-out text's tokens are too few for a context of {length:,}. "
            "It takes a run that holds out more, with data.val_fraction or data.val_path."
        )
    for index in np.unique(np.linspace(0, len(usable) - 1, _PASSAGES).round().astype(int)):
        stretch = usable[index]
        yield validation.context(stretch.start, length), stretch.tokens[:most], stretch.pieces[:most] != UNSCORED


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
