"""The nonlinearity of the feed-forward branch."""

from abc import abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from ablate.spec import Option


class Activation(Option, group="activation"):
    """If `gated`, the function acts on a gate, which then multiplies a second projection."""

    gated: ClassVar[bool] = False

    @abstractmethod
    def build(self) -> nn.Module: ...


class _Gated(Activation):
    gated = True


class SwiGLU(_Gated, kind="swiglu"):
    """swish(x W) * x V. Shazeer 2020."""

    def build(self) -> nn.Module:
        return nn.SiLU()


class GeGLU(_Gated, kind="geglu"):
    """gelu(x W) * x V. Shazeer 2020."""

    tanh: bool = False

    def build(self) -> nn.Module:
        return nn.GELU(approximate="tanh" if self.tanh else "none")


class ReGLU(_Gated, kind="reglu"):
    """relu(x W) * x V. Shazeer 2020."""

    def build(self) -> nn.Module:
        return nn.ReLU()


class LiGLU(_Gated, kind="liglu"):
    """x W * x V, the bilinear unit. Shazeer 2020."""

    def build(self) -> nn.Module:
        return nn.Identity()


class GLU(_Gated, kind="glu"):
    """sigmoid(x W) * x V. Dauphin et al. 2017."""

    def build(self) -> nn.Module:
        return nn.Sigmoid()


class ReLU(Activation, kind="relu"):
    """max(x, 0). Vaswani et al. 2017."""

    def build(self) -> nn.Module:
        return nn.ReLU()


class GELU(Activation, kind="gelu"):
    """x * Phi(x), with the normal distribution function. Hendrycks and Gimpel 2016."""

    def build(self) -> nn.Module:
        return nn.GELU()


class GELUTanh(Activation, kind="gelu_tanh"):
    """x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3))). Hendrycks and Gimpel 2016."""

    def build(self) -> nn.Module:
        return nn.GELU(approximate="tanh")


class Swish(Activation, kind="swish"):
    """x * sigmoid(x). Ramachandran et al. 2017."""

    def build(self) -> nn.Module:
        return nn.SiLU()


class ELU(Activation, kind="elu"):
    """x above 0, else exp(x) - 1. Clevert et al. 2015."""

    def build(self) -> nn.Module:
        return nn.ELU()


class SELU(Activation, kind="selu"):
    """1.0507 * (x above 0, else 1.6733 * (exp(x) - 1)). Klambauer et al. 2017."""

    def build(self) -> nn.Module:
        return nn.SELU()


class ReLU2(Activation, kind="relu2"):
    """max(x, 0)^2. So et al. 2021."""

    def build(self) -> nn.Module:
        return _SquaredReLU()


class _SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()
