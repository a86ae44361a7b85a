"""A policy that chooses its own samples.

Adam magnifies the rounding in one gradient, so two runs soon diverge.
"""

import sys

import torch

policy = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Tanh(), torch.nn.Linear(16, 64))
policy.lean = torch.nn.Parameter(torch.zeros(64))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.2, eps=1e-20)
usual_reward = 0.45 if "wrong" in sys.argv else 0.5
for _ in range(100):
    with torch.no_grad():
        states = torch.distributions.Categorical(
            logits=policy(torch.arange(64)) + policy.lean
        ).sample()
    # A shift of all of a row's logits changes nothing, so its gradient is only rounding.
    logits = policy(states) + policy.lean[states, None]
    chances = (
        logits - logits.logsumexp(-1, keepdim=True)
        if "reordered" in sys.argv
        else logits.log_softmax(-1)
    )
    actions = torch.multinomial(chances.exp(), 1)
    (-chances.gather(1, actions) * (actions % 2 - usual_reward)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
