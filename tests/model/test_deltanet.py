import random

import pytest
import torch
import torch.nn.functional as F
from support import randomize, tokens
from torch.utils.flop_counter import FlopCounterMode

import ablate
from ablate.model.mixers.deltanet import chunked, step


def recurrence(q, k, v, log_decay, rate, documents):
    """Equation 10 of Yang et al. 2024: S = S a (I - b k k^T) + b v k^T, and o = S q."""
    state, outputs = q.new_zeros(len(q), q.shape[2], v.shape[-1], k.shape[-1]), []
    for t in range(q.shape[1]):
        if t and documents is not None:
            state = state * (documents[:, t] == documents[:, t - 1])[:, None, None, None]
        a, b, key = log_decay[:, t, :, None, None].exp(), rate[:, t, :, None, None], k[:, t, :, :, None]
        state = a * state @ (torch.eye(k.shape[-1]) - b * key @ key.mT) + b * v[:, t, :, :, None] @ key.mT
        outputs.append((state @ q[:, t, :, :, None])[..., 0])
    return torch.stack(outputs, 1), state.mT


@pytest.mark.parametrize("seed", range(12))
def test_chunks_agree_with_the_recurrence(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    length, size = rng.randint(1, 70), rng.choice([1, 4, 7, 32])
    q, k, v = (F.normalize(torch.randn(2, length, 3, width), dim=-1) for width in (5, 5, 6))
    inputs = [
        it.requires_grad_()
        for it in (q, k, v, -torch.rand(2, length, 3) * rng.choice([0.1, 20]), torch.rand(2, length, 3))
    ]
    documents = (torch.rand(2, length) < 0.1).cumsum(1) if seed % 2 else None
    results = []
    for mixed, state in (chunked(*inputs, documents, size), recurrence(*inputs, documents)):
        results.append([mixed, state, *torch.autograd.grad(mixed.sin().sum() + state.cos().sum(), inputs)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_memory_is_linear_in_the_context():
    def kept_per_token(length):
        kept, x = [], torch.zeros(1, length, 2, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()), lambda _: None):
            chunked(x, x, x, x[..., 0], x[..., 0], None, 32)
        return sum(kept) / length

    assert kept_per_token(2048) <= 1.05 * kept_per_token(256)


def test_changing_one_document_never_moves_another():
    model = randomize(ablate.build_model(["size=micro", "pattern=hybrid_deltanet", "model.mask_documents=true"]))
    before = tokens()  # its second documents start at 7 and at 12
    after = before.clone()
    after[0, :7] = after[1, :12] = 1
    moved = (model(before) != model(after)).any(-1)
    assert moved.tolist() == [[position < start for position in range(32)] for start in (7, 12)]


def test_flops_are_torchs_count_of_one_step_of_the_recurrence():
    mixer = ablate.build_model(["size=micro", "pattern=hybrid_deltanet"]).blocks[0].mixer
    q, gate = torch.randn(1, 1, 4, 16), torch.rand(1, 1, 4)
    with FlopCounterMode(display=False) as counter:
        step(q, q, q, -gate, gate, torch.zeros(1, 4, 16, 16))
    projections = 2 * sum(it.weight.numel() for it in mixer.modules() if isinstance(it, ablate.Linear))
    assert mixer.forward_flops(32) == pytest.approx(projections + counter.get_total_flops(), abs=2 * mixer.conv.numel())
