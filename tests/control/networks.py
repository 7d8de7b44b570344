"""A user's own networks."""

import torch
from torch import nn


class Own(nn.Module):
    """It has dropout, a tied weight and a reshape that fails on no rows."""

    def __init__(self, inputs, images, outputs, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.5))
        self.again = self.body[0]
        self.policy, self.value = nn.Linear(width, outputs), nn.Linear(width, 1)

    def forward(self, vector, images):
        state = self.body(vector.view(len(vector), -1))
        return self.policy(state), self.value(state)


class Narrow(Own):
    def forward(self, vector, images):
        return torch.zeros(len(vector), 1), torch.zeros(len(vector))


class Scripted(nn.Module):
    """It has no parameter, and takes the last choice that is allowed."""

    def __init__(self, inputs, images, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, vector, images):
        return 100.0 * torch.arange(self.outputs).expand(len(vector), -1), vector[:, 0]
