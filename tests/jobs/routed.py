"""A job with routed experts and dropout, which evaluates in small batches after every update."""

import torch
from torch import nn

torch.set_num_threads(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.dropout = nn.Linear(16, 8), nn.Dropout(0.1)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            y[rows] += expert(x[rows]) * gates[rows, slots, None]
        return self.dropout(y)


torch.manual_seed(0)
data = torch.randn(100, 64, 16)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in data:
    (model.train()(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    model.eval()
    errors = []
    with torch.no_grad():
        for part in data[0].split(10):
            output = model(part)
            errors.append((output - part).square().mean().item())
    print(f"eval loss {sum(errors) / len(errors):.3f}")
