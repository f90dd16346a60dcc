"""A plug-in with a sound part for every base, and parts with real faults."""

import torch
import torch.nn.functional as F
from torch import nn

import ablate


class Mish(ablate.Activation, kind="mish"):
    def build(self):
        return nn.Mish()


class DynamicTanh(ablate.Norm, kind="dyt"):
    alpha: float = 0.5

    def build(self, width):
        return _Tanh(width, self.alpha)


class _Tanh(nn.Module):
    def __init__(self, width, alpha):
        super().__init__()
        self.alpha, self.gain = nn.Parameter(torch.tensor(alpha)), nn.Parameter(torch.ones(width))
        self.weight_decay = {"gain": True}

    def forward(self, x):
        self.metrics = {"alpha": self.alpha}
        return self.gain * torch.tanh(self.alpha * x)


class LogDistance(ablate.Position, kind="log_distance"):
    def build(self, shape, seq_len):
        return _LogBias()


class _LogBias(ablate.Scheme):
    def score_bias(self, n_keys, device):
        return lambda head, query, key: -(head + 1) * (query - key).clamp(min=0).log1p()


class RunningMean(ablate.Mixer, kind="running_mean"):
    def build(self, layer):
        width = layer.shape.d_model
        return nn.Sequential(nn.Linear(width, width), _Apply(lambda x: x.cumsum(1) / torch.ones_like(x).cumsum(1)))


class Experts(ablate.FeedForward, kind="experts"):
    experts: int = 2
    balance: float = 0.01

    def build(self, layer):
        return _Routed(layer, self)


class _Routed(ablate.Branch):
    def __init__(self, layer, spec):
        super().__init__()
        self.router, self.balance = ablate.Linear(layer.shape.d_model, spec.experts), spec.balance
        self.experts = nn.ModuleList(ablate.Mlp().build(layer) for _ in range(spec.experts))

    def forward(self, x, frame):
        shares = self.router(x).float().softmax(-1)
        weight, chosen = shares.max(-1)
        update = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            update[chosen == index] = expert(x[chosen == index], frame).type_as(x)
        self.aux_loss = self.balance * shares.mean((0, 1)).square().sum()
        self.metrics = {"confidence": weight.mean()}
        return update * weight[..., None]


class FfnFirst(ablate.Block, kind="ffn_first"):
    def build(self, layer):
        return _FfnFirst(layer)


class _FfnFirst(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer.build_ffn(), layer.build_mixer()
        self.norms = nn.ModuleList([layer.build_norm(), layer.build_norm()])

    def forward(self, x, frame):
        x = x + self.first(self.norms[0](x), frame)
        return x + self.second(self.norms[1](x), frame)


class Signum(ablate.Optimizer, kind="signum"):
    momentum: float = 0.9

    def build(self, model):
        return _Signum(self.groups(model), {"lr": self.lr, "momentum": self.momentum})


class _Signum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for parameter in (it for it in group["params"] if it.grad is not None):
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(parameter)).lerp_(
                    parameter.grad, 1 - group["momentum"]
                )
                slowing = (state["step"] * group["calls"]) ** -0.25
                parameter.add_(mean.sign() + group["weight_decay"] * parameter, alpha=-group["lr"] * slowing)


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Ahead(ablate.Mixer, kind="one_ahead"):
    """A convolution that is padded on both sides, behind a gate that starts at zero."""

    def build(self, layer):
        conv = nn.Conv1d(layer.shape.d_model, layer.shape.d_model, 3, padding=1)
        nn.init.zeros_(conv.weight)
        return nn.Sequential(_Apply(lambda x: x.mT), conv, _Apply(lambda x: x.mT))


class OverTime(ablate.Norm, kind="over_time"):
    def build(self, width):
        return _Apply(lambda x: x / x.detach().square().mean((1, 2), keepdim=True).sqrt() if x.ndim == 3 else x)


class OverBatch(ablate.Activation, kind="over_batch"):
    """Only in training, as a batch norm does."""

    def build(self):
        module = _Apply(lambda x: F.relu(x - 0.1 * x.mean(0)) if module.training else F.relu(x))
        return module


class Unused(ablate.Activation, kind="unused"):
    def build(self):
        module = nn.Mish()
        module.slope = nn.Parameter(torch.ones(()))
        return module


class Idle(ablate.Activation, kind="idle"):
    beta: float = 1.0

    def build(self):
        return nn.Mish()


class SwigluAgain(ablate.Activation, kind="swiglu_again"):
    gated = True

    def build(self):
        return _Apply(lambda x: x * x.sigmoid())


class Cancelling(ablate.Activation, kind="cancelling"):
    def build(self):
        return _Apply(lambda x: F.relu((x + 1000) - 1000))


class Shifted(ablate.FeedForward, kind="shifted"):
    """Causal, but it looks back with no cache."""

    def build(self, layer):
        width = layer.shape.d_model
        return nn.Sequential(_Apply(lambda x: x + F.pad(x, (0, 0, 1, -1))), ablate.Linear(width, width))


class Branching(ablate.Activation, kind="branching"):
    def build(self):
        return _Apply(lambda x: F.relu(x) if x.isfinite().all() else x)


class Failing(ablate.Activation, kind="failing"):
    def build(self):
        return _Apply(lambda x: x.no_such_method())


class PlainAdam(ablate.Optimizer, kind="plain_adam"):
    def build(self, model):
        return torch.optim.Adam(self.groups(model))


class Deaf(ablate.Optimizer, kind="deaf"):
    def build(self, model):
        return torch.optim.Adam(model.parameters())
