"""Parts that reach across layers, each against a plain version of its formula."""

import pytest
import torch
import torch.nn.functional as F
from support import job_for, randomize, tokens

import ablate
from ablate.model.cost import cost
from ablate.training.loss import Loss

POSITIONS = torch.arange(32)


def build(*overrides):
    return randomize(ablate.build_model(["size=micro", "position=none", *overrides]))


def branches(model):
    """Each branch with its norm, as a function of what it reads."""
    frame = ablate.Frame(POSITIONS, model.schemes[0])
    for block in model.blocks:
        yield lambda x, block=block: block.mixer(block.mixer_input(x), frame)
        yield lambda x, block=block: block.ffn(block.ffn_input(x), frame)


def layers(model):
    both = list(branches(model))
    return [lambda x, a=a, f=f: (h := x + a(x)) + f(h) for a, f in zip(both[::2], both[1::2], strict=True)]


def assert_stream(model, expected):
    torch.testing.assert_close(model.stream(tokens()), expected, atol=2e-5, rtol=1e-5)


def test_the_shortcut_to_the_embedding():
    model = build("residual=x0")
    x = x0 = model.embedding(tokens())
    for layer, a, b in zip(layers(model), model.residual.of_stream, model.residual.of_embedding, strict=True):
        x = layer(a * x + b * x0)
    assert_stream(model, x)


def test_unet_skips_with_a_middle_layer():
    model = build("residual=unet", "model.n_layers=5")
    f, w = layers(model), model.residual.weights
    first = f[0](model.embedding(tokens()))
    second = f[1](first)
    assert_stream(model, f[4](f[3](f[2](second) + w[1] * second) + w[0] * first))


def test_attention_over_depth():
    model = build("residual=attention")
    queries = [it.query for block in model.blocks for it in (block.mixer_connection, block.ffn_connection)]
    outputs = [model.embedding(tokens())]

    def read(query):
        y = torch.stack(outputs)
        return y[0] if query is None else ((F.rms_norm(y, (64,), eps=1e-6) @ query).softmax(0)[..., None] * y).sum(0)

    for branch, query in zip(branches(model), queries, strict=True):
        outputs.append(branch(read(query)))
    assert_stream(model, read(model.residual.query))


def test_hyper_connections_are_deepseek_v4s():
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Config, DeepseekV4HyperConnection

    model = build("residual=hyper", "model.n_layers=2")
    x = model.embedding(tokens())[:, :, None].repeat(1, 1, 4, 1)
    connections = [it for block in model.blocks for it in (block.mixer_connection, block.ffn_connection)]
    for branch, ours in zip(branches(model), connections, strict=True):
        theirs = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=64, rms_norm_eps=1e-6))
        theirs.fn, theirs.base, theirs.scale = ours.project.weight, ours.base, ours.scale
        writes, mixing, read = theirs(x)
        x = writes[..., None] * branch(read)[:, :, None] + mixing.mT @ x
    torch.testing.assert_close(model.stream(tokens()), x.mean(2), atol=5e-5, rtol=1e-5)


def test_looped_layers():
    model = build("model.loops=3")
    x = model.embedding(tokens())
    for layer in layers(model) * 3:
        x = layer(x)
    assert_stream(model, x)
    once, thrice = cost(build().architecture), cost(model.architecture)
    head = 6 * 64 * 256
    assert (thrice.params, thrice.flops_per_token - head) == (once.params, 3 * (once.flops_per_token - head))


def by_head(x):
    return x.unflatten(-1, (4, 16)).transpose(1, 2)


def attended(mixer, q, k, v):
    return mixer.out(
        F.scaled_dot_product_attention(*map(by_head, (q, k, v)), is_causal=True).transpose(1, 2).flatten(2)
    )


@pytest.mark.parametrize("field", ["value_residual=true", "value_embeddings=true", "share_kv=3"])
def test_values_from_elsewhere(field):
    model = build(f"attention.{field}")
    x = model.embedding(tokens())
    for index, block in enumerate(model.blocks):
        mixer, normed = block.mixer, block.mixer_input(x)
        if field != "share_kv=3" or index in (0, 3):
            k, v = mixer.k(normed), mixer.v(normed)
        if index == 0:
            first = v
        elif field == "value_residual=true":
            share = mixer.hooks["value_residual"].share
            v = (1 - share) * v + share * first
        elif field == "value_embeddings=true" and index % 2:
            own = mixer.hooks["value_embedding"]
            v = v + own.gate.repeat_interleave(16) * own.table.weight[tokens()]
        x = x + attended(mixer, mixer.q(normed), k, v)
        x = x + block.ffn(block.ffn_input(x), ablate.Frame(POSITIONS, None))
    assert_stream(model, x)


def test_shared_keys_halve_the_cache():
    shared, own = (cost(build(f"attention.share_kv={layers}").architecture) for layers in (2, 1))
    assert shared.kv_bytes_per_token == own.kv_bytes_per_token / 2


def test_canon_layers_at_all_four_sites():
    model = build("model.canon=true", "model.n_layers=1")
    (block,), x = model.blocks, model.embedding(tokens())

    def canon(module, x):
        return x + F.conv1d(F.pad(x.mT, (3, 0)), module.taps[:, None], groups=x.shape[-1]).mT

    def projected(branch, x):
        return [canon(own, linear(x)) for own, linear in zip(branch.canons, branch.projections(), strict=True)]

    x = x + attended(block.mixer, *projected(block.mixer, canon(block.mixer_canon, block.mixer_input(x))))
    gate, up = projected(block.ffn, canon(block.ffn_canon, block.ffn_input(x)))
    assert_stream(model, x + block.ffn.down(F.silu(gate) * up))


@pytest.mark.parametrize("variant", ["ffn=mlp", "ffn=moe ffn.shared=1 pattern=hybrid"])
def test_with_zero_outputs_every_layer_starts_as_the_identity(variant):
    model = ablate.build_model(["size=micro", "init.zero_outputs=true", *variant.split()])
    assert torch.equal(model.stream(tokens()), model.embedding(tokens()))


@pytest.mark.parametrize("masked", [False, True])
def test_multi_token_prediction_reports_the_next_tokens_loss(masked):
    model = build("objective=multi_token", "objective.weight=0.3", f"model.mask_documents={masked}")
    text = tokens(length=33)
    objective, nats = Loss(model)(text[:, :-1], text[:, 1:])
    x, documents = model.stream(text[:, :-1]), (text == 255).cumsum(1)
    expected = plain = F.cross_entropy(model.logits(x).mT, text[:, 1:], reduction="sum")
    for ahead, head in enumerate(model.objective.heads, start=1):
        logits = model.logits(x + head(F.rms_norm(x, (64,), eps=1e-6)))[:, :-ahead]
        losses = F.cross_entropy(logits.mT, text[:, 1 + ahead :], reduction="none")
        in_one_document = documents[:, : 32 - ahead] == documents[:, ahead:32]
        expected = expected + 0.3**ahead * (losses[in_one_document] if masked else losses).sum()
    torch.testing.assert_close([objective, nats], [expected, plain.detach()])


def test_any_mixer_or_ffn_goes_in_chosen_layers():
    chosen = ["pattern=hybrid", "pattern.mixer=kda", "pattern.mixer.key_dim=8", "pattern.mixer_layers=[0,2]"]
    architecture = build(*chosen, "attention=mqa", "ffn=moe", "model.ffn_layers=[2,3]").architecture
    found = [(layer.index, layer.mixer.kind, layer.ffn.kind) for layer in architecture.layers()]
    assert found == [(0, "kda", "mlp"), (1, "mqa", "mlp"), (2, "kda", "moe"), (3, "mqa", "moe")]
    assert architecture.layers()[0].mixer.key_dim == 8


def test_the_general_hybrid_of_deltanet_is_the_older_one():
    older, general = build("pattern=hybrid_deltanet"), build("pattern=hybrid", "pattern.mixer=gated_deltanet")
    assert torch.equal(older(tokens()), general(tokens()))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attention=mamba2 position=alibi", "position=alibi.* acts within attention"),
        ("attention=kda stability=qk_norm", "qk_norm acts within attention"),
        ("attention=kda pattern=sliding", "pattern=sliding acts within attention"),
        ("pattern=hybrid pattern.mixer=mamba", "pattern.mixer has no option 'mamba'.*mamba2"),
        ("pattern=hybrid pattern.mixer.key_dim=8", "pattern.mixer.key_dim"),
        ("pattern.mixer=kda", "belongs to pattern=hybrid"),
        ("pattern=hybrid pattern.mixer_layers=[4]", "layers are 0 to 3"),
        ("ffn=moe ffn.active=9", "more than ffn.experts"),
        ("ffn=moe ffn.dense_layers=4", "none of the 4 layers"),
        ("ffn=moe ffn.shared_gate=true", "no effect with ffn.shared=0"),
        ("ffn=none activation=relu", "no effect with ffn=none"),
        ("model.ffn_layers=[1]", "Choose one"),
        ("residual=hyper norm_placement=post", "no such single stream"),
        ("attention.share_kv=2 model.n_layers=1", "needs two layers"),
    ],
)
def test_what_would_have_no_effect_is_refused(overrides, message):
    with pytest.raises(ablate.UsageError, match=message):
        job_for("size=micro", "data=copy", *overrides.split())
