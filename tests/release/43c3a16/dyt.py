import torch

import ablate


class Squash(ablate.Norm, kind="dyt"):
    def build(self, width):
        return torch.nn.Tanh()
