import torch

import ablate


class Mish(ablate.Activation, kind="mish"):
    def build(self):
        return torch.nn.Mish()
