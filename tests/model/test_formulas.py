"""Each part against its published formula, or against another library's implementation."""

import argparse
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from support import options, randomize, tokens
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ablate
from ablate.model.cost import cost
from ablate.model.frame import Frame
from ablate.model.positions import Scheme


def build(*overrides):
    return ablate.build_model(["size=micro", *overrides]).eval()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


NO_POSITIONS = Frame(torch.arange(32), Scheme())


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


GATES = {"swiglu": lambda x: x * sigmoid(x), "geglu": gelu, "reglu": lambda x: x * (x > 0), "glu": sigmoid}
GATES["liglu"] = lambda x: x
PLAIN = {
    "relu": lambda x: x * (x > 0),
    "gelu": gelu,
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "swish": lambda x: x * sigmoid(x),
    "elu": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "selu": lambda x: 1.0507009873554805 * torch.where(x > 0, x, 1.6732632423543772 * (x.exp() - 1)),
    "relu2": lambda x: x * x * (x > 0),
}


@pytest.mark.parametrize("kind", options("activation"))
def test_feed_forward(kind):
    ffn, x = build(f"activation={kind}").blocks[0].ffn.double(), noise(2, 32, 64).double()
    up = x @ ffn.up.weight.T
    if kind == "clamped_swiglu":
        x, up = 4 * x, 4 * up  # some pass the limit
        gate = (x @ ffn.gate.weight.T).clamp(max=7)
        hidden = gate * sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    else:
        hidden = GATES[kind](x @ ffn.gate.weight.T) * up if kind in GATES else PLAIN[kind](up)
    torch.testing.assert_close(ffn(x, NO_POSITIONS), hidden @ ffn.down.weight.T)


def test_dynamic_tanh():
    assert build("norm=dyt", "norm.alpha=0.7").final_norm.alpha.item() == pytest.approx(0.7)
    norm, x = randomize(build("norm=dyt").final_norm), noise(5, 64)
    torch.testing.assert_close(norm(x), norm.weight * torch.tanh(norm.alpha * x) + norm.bias)


@pytest.mark.parametrize("kind", [it for it in options("norm") if it != "dyt"])
def test_norm(kind):
    norm, x = randomize(build(f"norm={kind}", "norm.eps=0.1").final_norm), noise(5, 64) + 1
    centred = x if kind == "rmsnorm" else x - x.mean(-1, keepdim=True)
    expected = centred / (centred.square().sum(-1, keepdim=True) / 64 + 0.1).sqrt()
    expected = expected * (1 if kind == "nonparametric" else norm.weight) + (norm.bias if kind == "layernorm" else 0)
    torch.testing.assert_close(norm(x), expected)
    assert len(list(norm.parameters())) == {"nonparametric": 0, "layernorm": 2}.get(kind, 1)


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_serial_block_is_torchs_encoder_layer(placement):
    model = build(f"norm_placement={placement}", "norm=layernorm", "activation=relu", "model.bias=true")
    block = randomize(model.blocks[0])
    theirs = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True, norm_first=placement == "pre")
    qkv = block.mixer.projections()
    theirs.self_attn.in_proj_weight.data = torch.cat([linear.weight for linear in qkv])
    theirs.self_attn.in_proj_bias.data = torch.cat([linear.bias for linear in qkv])
    norms = (block.mixer_input, block.ffn_input) if placement == "pre" else (block.mixer_stream, block.ffn_stream)
    targets = [theirs.self_attn.out_proj, theirs.linear1, theirs.linear2, theirs.norm1, theirs.norm2]
    for target, source in zip(targets, [block.mixer.out, block.ffn.up, block.ffn.down, *norms], strict=True):
        target.load_state_dict(source.state_dict())
    x = noise(2, 32, 64)
    expected = theirs(x, nn.Transformer.generate_square_subsequent_mask(32))
    torch.testing.assert_close(block(x, NO_POSITIONS), expected)
    assert isinstance(model.final_norm, nn.Identity) == (placement == "post")


@pytest.mark.parametrize("placement", options("norm_placement"))
@pytest.mark.parametrize("style", ["serial", "parallel"])
def test_where_the_norms_sit(placement, style):
    block = build(f"norm_placement={placement}", f"block={style}", "norm=nonparametric", "model.bias=[ffn]").blocks[0]
    randomize(block)

    def norm(x, *placements):
        return F.layer_norm(x, (64,)) if placement in placements else x

    def update(branch, x):
        return norm(branch(norm(x, "pre", "double"), NO_POSITIONS), "double", "output")

    x = 3 * noise(2, 32, 64)
    if style == "serial":
        h = norm(x + update(block.mixer, x), "post")
        expected = norm(h + update(block.ffn, h), "post")
    else:
        expected = norm(x + update(block.mixer, x) + update(block.ffn, x), "post")
    torch.testing.assert_close(block(x, NO_POSITIONS), expected)


def test_parallel_block_projects_once():
    block = build("block=parallel").blocks[0]
    with torch.profiler.profile() as profile:
        block(noise(2, 32, 64), NO_POSITIONS)
    assert [event.count for event in profile.key_averages() if event.key == "aten::linear"] == [3]


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(
    ("kind", "frequencies"),
    [
        ("rope", [500 ** (-i / 8) for i in range(8)]),
        ("partial_rope", [1, 500**-0.5]),
        ("p_rope", [1, 500 ** (-1 / 8), 0, 0, 0, 0, 0, 0]),
    ],
)
def test_rope_is_multiplication_by_a_unit_complex_number(kind, frequencies, pairing):
    scheme = build(f"position={kind}", "position.theta=500", f"position.pairing={pairing}").schemes[0]
    q, positions, n = noise(1, 4, 2, 16), torch.tensor([0, 1, 300, 4095]), len(frequencies)
    real, imaginary = (slice(0, n), slice(n, 2 * n)) if pairing == "half" else (slice(0, 2 * n, 2), slice(1, 2 * n, 2))
    expected, angles = q.double(), positions[:, None, None] * torch.tensor(frequencies, dtype=torch.float64)
    turned = torch.complex(expected[..., real], expected[..., imaginary]) * torch.exp(1j * angles)
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    # Angles in bf16 would be wrong by whole radians at these positions.
    with torch.autocast("cpu", torch.bfloat16):
        for actual in scheme.bfloat16().rotate(q, q, positions):
            torch.testing.assert_close(actual.double(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "relative"), [("rope", True), ("p_rope", True), ("sinusoidal", False)])
def test_whether_scores_depend_only_on_the_offset(kind, relative):
    model, x = build(f"position={kind}"), noise(1, 8, 64)
    scheme, mixer = model.schemes[0], model.blocks[0].mixer

    def scores(start):
        positions = start + torch.arange(8)
        embedded = scheme.embed(x, positions)
        q, k = scheme.rotate(mixer.q(embedded).view(1, 8, 4, 16), mixer.k(embedded).view(1, 8, 4, 16), positions)
        return torch.einsum("bthk,bshk->bhts", q, k)

    assert torch.allclose(scores(0), scores(17), atol=1e-3) == relative


def test_sinusoids_are_vaswanis():
    added = build("position=sinusoidal").schemes[0].embed(torch.zeros(1, 32, 64), torch.arange(32))[0]
    waves = [[(math.sin, math.cos)[d % 2](p / 10000 ** (d // 2 * 2 / 64)) for d in range(64)] for p in range(32)]
    torch.testing.assert_close(added, torch.tensor(waves))


def bias_grid(scheme, heads, length):
    index = torch.arange(length)
    return scheme.score_bias(length, "cpu")(torch.arange(heads)[:, None, None], index[:, None], index)


@pytest.mark.parametrize("heads", [4, 6, 8, 12])
def test_alibi_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    scheme = build("position=alibi", f"model.n_heads={heads}", "model.head_dim=8").schemes[0]
    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, :, 1:]
    distance = torch.arange(20)[:, None] - torch.arange(20)
    torch.testing.assert_close(bias_grid(scheme, heads, 20).tril(), (-slopes * distance).tril())


def test_relative_buckets_are_t5s():
    from transformers import T5Config
    from transformers.models.t5.modeling_t5 import T5Attention

    (scheme,) = build("position=t5_relative").schemes
    theirs = T5Attention(T5Config(num_heads=4, is_decoder=True), has_relative_attention_bias=True, layer_idx=0)
    theirs.relative_attention_bias.weight = scheme.table.weight
    assert torch.equal(bias_grid(scheme, 4, 300).tril(), theirs.compute_bias(300, 300)[0].tril())


def test_global_nope_layers_have_no_positions():
    model = build("pattern=local_global_nope", "model.n_layers=8")
    assert [type(model.schemes[index]) is Scheme for index in model.scheme_of_block] == [False, False, False, True] * 2


@pytest.mark.parametrize(
    ("overrides", "windowed"),
    [
        ("pattern=sliding", "LLLLLL"),
        ("pattern=alternating", "LGLGLG"),
        ("pattern=local_global", "LLLGLL"),
        ("pattern=local_global pattern.ratio=2", "LLGLLG"),
    ],
)
def test_which_layers_reach_the_first_token(overrides, windowed):
    model, x = build(*overrides.split(), "model.n_layers=6"), noise(1, 32, 64).requires_grad_()
    reach = [torch.autograd.grad(block(x, NO_POSITIONS)[0, -1].sum(), x)[0][0, 0].any() for block in model.blocks]
    assert "".join("G" if reaches else "L" for reaches in reach) == windowed


@pytest.mark.parametrize("scope", ["head", "whole"])
def test_attention_with_groups_qk_norm_and_a_cap(scope):
    tricks = ["stability=[qk_norm,attn_softcap]", f"stability.qk_norm.scope={scope}", "stability.attn_softcap.cap=2"]
    model = randomize(build("attention=gqa", "attention.kv_heads=2", "model.head_dim=8", *tricks))
    mixer, x, frame = model.blocks[0].mixer, noise(1, 32, 64), Frame(torch.arange(32), model.schemes[0])

    def normed(linear, norm):
        spans = linear(x).view(1, 32, -1, 8 if scope == "head" else linear.out_features)
        return (spans / (spans.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.norm.weight).view(1, 32, -1, 8)

    q, k = frame.scheme.rotate(normed(mixer.q, mixer.q_norm), normed(mixer.k, mixer.k_norm), frame.positions)
    v, heads = mixer.v(x).view(32, 2, 8), []
    for head in range(4):
        scores = 2 * torch.tanh(q[0, :, head] @ k[0, :, head // 2].T / math.sqrt(8) / 2)
        heads.append(scores.masked_fill(torch.ones(32, 32).triu(1).bool(), -math.inf).softmax(-1) @ v[:, head // 2])
    torch.testing.assert_close(mixer(x, frame)[0], mixer.out(torch.cat(heads, -1)))


def test_logit_cap():
    capped = build("stability=logit_softcap", "stability.logit_softcap.cap=2")
    torch.testing.assert_close(capped(tokens()), 2 * torch.tanh(build()(tokens()) / 2))


def test_variants_with_one_seed_share_their_matrices():
    base = build().state_dict()
    other = build("block=parallel", "norm=layernorm", "position=learned", "attention=gqa", "model.n_layers=6")
    shared = {name: p for name, p in other.state_dict().items() if name in base and p.shape == base[name].shape}
    assert {"embedding.weight", "blocks.3.mixer.q.weight", "blocks.0.ffn.gate.weight", "head.weight"} <= set(shared)
    assert all(torch.equal(parameter, base[name]) for name, parameter in shared.items())
    matrices = [p for model in (build(), build("seed=1")) for p in model.parameters() if p.shape == (64, 64)]
    correlations = torch.stack([matrix.flatten() for matrix in matrices]).corrcoef().triu(1)
    assert correlations.abs().max() < 0.08  # five standard errors


@pytest.mark.parametrize(
    ("init", "embedding", "up", "down"),
    [
        ("fan_in", 1, 128**-0.5, 512**-0.5),
        ("gpt2", 0.02, 0.02, 0.02 / math.sqrt(8)),
        ("xavier", 1, math.sqrt(2 / 640), math.sqrt(2 / 640)),
    ],
)
def test_init_scales(init, embedding, up, down):
    model = build("size=tiny", "activation=relu", f"init={init}")
    actual = [
        module.weight.std().item() for module in (model.embedding, model.blocks[1].ffn.up, model.blocks[1].ffn.down)
    ]
    assert actual == pytest.approx([embedding, up, down], rel=0.02)


def last_matrix_gradients(placement, layers):
    """Xiong et al.'s setting: Xavier init, unit embeddings, and the gradient of each FFN's second matrix.

    Theirs is the expected gradient, so the batch is real text: on random targets it would be only noise.
    """
    text = torch.tensor(list(inspect.getsource(argparse).encode()[: 64 * 33 * 30])).view(-1, 33)
    total = torch.zeros(layers)
    for seed in range(3):
        shape = [f"model.n_layers={layers}", "norm=layernorm", "activation=relu", "position=sinusoidal"]
        model = build(f"norm_placement={placement}", "init=xavier", f"seed={seed}", *shape)
        F.cross_entropy(model(text[seed::30, :-1]).flatten(0, 1), text[seed::30, 1:].flatten()).backward()
        total += torch.stack([block.ffn.down.weight.grad.norm() for block in model.blocks])
    return total / 3


def test_gradients_at_init_follow_xiong_et_al():
    pre, post = ({depth: last_matrix_gradients(kind, depth) for depth in (6, 24)} for kind in ("pre", "post"))
    assert post[24][-1] / post[6][-1] == pytest.approx(1, abs=0.2)  # does not depend on the depth
    assert pre[24][-1] / pre[6][-1] == pytest.approx(math.sqrt(6 / 24), abs=0.15)  # falls as 1 / sqrt(depth)
    assert post[24][-4:].mean() > post[24][:4].mean()  # grows toward the output
    assert pre[24][-4:].mean() < pre[24][:4].mean()


def architecture(*overrides, vocab_size=256):
    from ablate.config.composer import Composer
    from ablate.jobs.run_spec import RunSpec

    spec = RunSpec.parse(Composer.bundled().values(overrides))
    return spec.sized(vocab_size, spec.train.seq_len, None)


def test_gpt2_has_its_published_parameter_count():
    assert cost(architecture("preset=gpt2", "size=124m", vocab_size=50257)).params == 124_439_808


@pytest.mark.parametrize("size", [size for size in options("size") if size != "micro"])
def test_gated_and_plain_ffns_are_within_a_percent(size):
    gated, plain = (cost(architecture(f"size={size}", f"activation={kind}")) for kind in ("swiglu", "relu"))
    shape = architecture(f"size={size}").model
    assert abs(gated.params - plain.params) < 0.01 * shape.n_layers * 8 * shape.d_model**2


@pytest.mark.parametrize("pattern", [it for it in options("pattern") if "hybrid" not in it])
def test_flops_are_torchs_count_less_the_hidden_keys(pattern):
    model = build(f"pattern={pattern}", "attention=gqa", "attention.kernel=dense")
    with FlopCounterMode(display=False) as counter:
        model(tokens(1)).sum().backward()
    masks = [block.mixer.kernel.additive_mask(torch.zeros(1, 32, 4, 16), None, None) for block in model.blocks]
    hidden = sum(mask.isinf().sum().item() for mask in masks)
    assert cost(model.architecture).flops_per_token == round((counter.get_total_flops() - 12 * 64 * hidden) / 32)


def test_kv_bytes():
    shape = architecture("size=micro", "attention=mqa", "pattern=local_global", "pattern.window=8")
    assert cost(shape).kv_bytes_per_token == 2 * 1 * 16 * (3 * 8 + 32) * 2 / 32
