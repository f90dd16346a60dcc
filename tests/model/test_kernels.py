import copy
import sys
import types

import flash_stand_ins
import pytest
import torch
from support import every_option, randomize, tokens
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention

import ablate
from ablate.errors import UsageError
from ablate.model.kernels import flex
from ablate.model.kernels.base import Hardware, Scoring
from ablate.model.kernels.choice import KERNELS, choose_kernel
from ablate.model.kernels.flash import installed_versions
from ablate.model.kernels.sdpa import backends
from ablate.model.masks import Causal, Chunk, Stride, Window
from ablate.model.transformer import Transformer

FEATURES = [
    *every_option(["pattern", "attention"]),
    "position=alibi attention=gqa",
    "position=t5_relative pattern=alternating",
    "stability=attn_softcap stability.attn_softcap.cap=1 attention=gqa pattern=sliding",
    "stability=attn_softcap stability.attn_softcap.cap=1 position=alibi",
    "model.mask_documents=true",
    "model.mask_documents=true pattern=alternating attention=gqa position=alibi",
]
GPU = Hardware(cuda=True, bf16=True, generation=9)
GPU_WITH_FLASH = Hardware(cuda=True, bf16=True, generation=9, flash_attn=frozenset({2, 3, 4}))
AMPERE_WITH_FLASH = Hardware(cuda=True, bf16=True, generation=8, flash_attn=frozenset({2, 4}))
FLASHES = ["flash2", "flash3", "flash4"]


@pytest.fixture
def stand_ins(monkeypatch):
    for name, module in flash_stand_ins.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(flex, "_compiled", lambda: flex_attention)


def twins(features, kernel, hardware, length=32):
    reference = ablate.build_model(
        ["size=micro", f"train.seq_len={length}", "attention.kernel=dense", *features.split()]
    )
    try:
        reference.architecture.kernel(hardware, wanted=kernel)
    except UsageError:
        return None
    other = Transformer(reference.architecture, kernel)
    other.load_state_dict(randomize(reference).state_dict())
    return reference, other


def served(kernels, hardware):
    """The features that a kernel says it serves, without building its module."""
    found = []
    for features in FEATURES:
        mixer = ablate.build_model(["size=micro", *features.split()]).blocks[0].mixer
        found += [
            (name, features) for name in kernels if KERNELS[name].obstacle(mixer.kernel.scoring, hardware) is None
        ]
    return found


def outputs_and_gradients(model, batch):
    logits = model(batch)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.roll(1).flatten()).backward()
    return {"logits": logits.cpu(), **{name: parameter.grad.cpu() for name, parameter in model.named_parameters()}}


@pytest.mark.parametrize(("kernel", "features"), served(["sdpa"], Hardware()) + served(FLASHES, GPU_WITH_FLASH))
def test_kernel_agrees_with_dense(kernel, features, stand_ins):
    reference, other = twins(features, kernel, GPU_WITH_FLASH)
    actual, expected = outputs_and_gradients(other, tokens()), outputs_and_gradients(reference, tokens())
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("features", FEATURES)
def test_flex_modifiers_agree_with_dense(features, stand_ins):
    reference, other = twins(features, "flex", GPU)
    other.requires_grad_(False)  # it has no backward pass on a CPU
    torch.testing.assert_close(other(tokens()), reference(tokens()), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("mask", [Causal(), Window(100), Chunk(200), Stride(300)])
def test_flex_visits_exactly_the_blocks_that_hold_a_visible_key(mask):
    kernel, index = flex.Flex(Scoring(16, 1.0, mask)), torch.arange(640)
    kernel.prepare(640, torch.device("cpu"))
    needed = mask.allows(index[:, None], index).view(5, 128, 5, 128).any(3).any(1)
    assert torch.equal(kernel.block_mask.to_dense()[0, 0].bool(), needed)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_window_of_w_sees_exactly_w_keys(kernel, stand_ins):
    blank, values = torch.zeros(1, 16, 1, 16), torch.eye(16).view(1, 16, 1, 16)
    weights = KERNELS[kernel](Scoring(16, 1.0, Window(4)))(blank, blank, values, None, None)[0, :, 0]
    assert [row.nonzero().flatten().tolist() for row in weights] == [[*range(max(0, i - 3), i + 1)] for i in range(16)]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_changing_one_document_never_moves_another(kernel, stand_ins):
    model = twins("model.mask_documents=true", kernel, GPU_WITH_FLASH)[1].requires_grad_(False)
    before = tokens()  # its second documents start at 7 and at 12
    after = before.clone()
    after[0, :7] = after[1, :12] = 1
    moved = (model(before) != model(after)).any(-1)
    assert moved.tolist() == [[position < start for position in range(32)] for start in (7, 12)]


def test_flash_versions_are_found_by_their_function(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace())  # as version 4 alone installs it
    monkeypatch.setitem(sys.modules, "flash_attn.cute", flash_stand_ins.MODULES["flash_attn.cute"])
    assert installed_versions() - {3} == {4}


@pytest.mark.parametrize(("mask", "keys"), [(Chunk(4), [12, 13, 14]), (Stride(4), [2, 6, 10, 11, 12, 13, 14])])
def test_keys_of_position_14(mask, keys):
    assert mask.allows(torch.tensor(14), torch.arange(32)).nonzero().flatten().tolist() == keys


@pytest.mark.parametrize(
    ("features", "hardware", "seq_len", "expected"),
    [
        ({}, Hardware(), 128, "dense"),
        ({}, Hardware(), 1024, "sdpa"),
        ({"cap": 50.0}, Hardware(), 1024, "dense"),
        ({}, GPU, 1024, "sdpa"),
        ({"mask": Window(8)}, GPU, 1024, "flex"),
        ({"cap": 50.0}, GPU, 1024, "flex"),
        ({"bias": "any"}, GPU_WITH_FLASH, 1024, "flex"),
        ({"bias": "linear"}, GPU_WITH_FLASH, 1024, "flash2"),
        ({"documents": True}, GPU, 1024, "flex"),
        ({}, AMPERE_WITH_FLASH, 1024, "sdpa"),
        ({"mask": Window(8)}, AMPERE_WITH_FLASH, 1024, "flash2"),
        ({"mask": Window(8), "cap": 50.0}, GPU_WITH_FLASH, 1024, "flash3"),
        ({"mask": Window(8), "dropout": 0.1}, GPU, 1024, "sdpa"),
    ],
)
def test_automatic_choice(features, hardware, seq_len, expected):
    assert choose_kernel("auto", [Scoring(64, 1.0), Scoring(64, 1.0, **features)], hardware, seq_len) == expected


@pytest.mark.parametrize(
    ("kernel", "hardware", "reason"),
    [("sdpa", GPU, "soft-cap"), ("flex", Hardware(), "CPU"), ("flash", GPU, "flash-attn package")],
)
def test_a_forced_kernel_that_cannot_serve_is_an_error(kernel, hardware, reason):
    with pytest.raises(UsageError, match=f"attention.kernel={kernel}.*{reason}"):
        choose_kernel(kernel, [Scoring(64, 1.0, cap=50.0)], hardware, 1024)


@pytest.mark.parametrize("masked", [False, True])
def test_sdpa_cannot_drop_to_its_math_kernel_on_a_gpu(masked):
    allowed = backends(True, masked=masked, dropout=False)
    assert SDPBackend.MATH not in allowed
    assert (SDPBackend.CUDNN_ATTENTION in allowed) != masked


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "features"), served(["sdpa", "flex"], GPU))
def test_kernel_agrees_with_dense_on_a_gpu(kernel, features):
    torch.compiler.reset()
    reference, other = twins(features, kernel, GPU, length=200)
    batch = tokens(length=200)
    actual = outputs_and_gradients(copy.deepcopy(other).cuda(), batch.cuda())
    torch.testing.assert_close(actual, outputs_and_gradients(reference, batch), atol=1e-3, rtol=1e-2)
