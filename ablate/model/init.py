"""Initial weights. Each is drawn from its own stream, named by the seed and the parameter's name."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import Generator, Tensor, nn

from ablate.model.parameters import Role, with_roles
from ablate.model.shape import Shape
from ablate.spec import Option, derive_seed


class Init(Option, group="init"):
    @abstractmethod
    def fill_matrix(self, weight: Tensor, role: Role, shape: Shape, generator: Generator) -> None: ...

    def table_std(self, role: Role, shape: Shape) -> float:
        """Embeddings enter the stream at unit scale, unless the table is also the head and is not scaled.

        Learned positions enter at the same scale as the tokens.
        """
        tokens = shape.d_model**-0.5 if shape.tie_embeddings or shape.scale_embeddings else 1.0
        return 1.0 if role is Role.POSITIONS and shape.scale_embeddings else tokens

    @torch.no_grad()
    def apply(self, model: nn.Module, shape: Shape, seed: int) -> None:
        for name, parameter, role in with_roles(model):
            generator = Generator().manual_seed(derive_seed(seed, name))
            if role in (Role.TOKENS, Role.POSITIONS):
                parameter.normal_(0, self.table_std(role, shape), generator=generator)
            elif role is Role.SCORES:
                parameter.normal_(0, shape.d_model**-0.5, generator=generator)  # as T5 does
            elif role not in (Role.OWN, Role.OWN_DECAYED):
                self.fill_matrix(parameter, role, shape, generator)


class FanIn(Init, kind="fan_in"):
    """Matrices N(0, 1 / fan_in). LeCun et al. 1998."""

    def fill_matrix(self, weight: Tensor, role: Role, shape: Shape, generator: Generator) -> None:
        weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)


class GPT2(Init, kind="gpt2"):
    """Everything N(0, std^2), divided by sqrt(2 * layers) where it writes the stream. Radford et al. 2019."""

    std: float = Field(default=0.02, gt=0)

    def table_std(self, role: Role, shape: Shape) -> float:
        return self.std

    def fill_matrix(self, weight: Tensor, role: Role, shape: Shape, generator: Generator) -> None:
        shrink = (2 * shape.n_layers) ** -0.5 if role is Role.RESIDUAL else 1.0
        weight.normal_(0, self.std * shrink, generator=generator)


class Xavier(Init, kind="xavier"):
    """Matrices uniform with variance 2 / (fan_in + fan_out). Glorot and Bengio 2010."""

    def fill_matrix(self, weight: Tensor, role: Role, shape: Shape, generator: Generator) -> None:
        nn.init.xavier_uniform_(weight, generator=generator)
