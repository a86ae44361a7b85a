"""Modules are named by their location in the model, also where the job calls only its parts."""

import torch
from torch import nn

from outpace.probe.profiling.nesting import Nesting


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(2, 2)
        self.critic = nn.Linear(2, 1)

    def act(self, x):
        return self.actor(x), self.critic(x)


def test_parts_that_a_method_calls_are_named_in_their_model():
    names = []
    nesting = Nesting(lambda name, *_: names.append(name))
    try:
        Agent().act(torch.ones(2))
    finally:
        nesting.close()
    assert names == ["model.actor", "model.critic"]
