"""A job with one of each usual cause of slowness, each on a line that names it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
ROWS, LENGTH, WIDTH, WORDS = 16, 64, 32, 2000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.pair = nn.Linear(2 * WIDTH, 1)

    def forward(self, ids, labels):
        x = self.embedding(ids)
        angles = torch.arange(400_000).float().sqrt().sin().exp().cumsum(0).cos()  # constant
        x = x + angles[:WIDTH]
        left = x.unsqueeze(1).repeat(1, LENGTH, 1, 1)  # copies
        right = x.unsqueeze(2).repeat(1, 1, LENGTH, 1)  # copies
        x = self.pair(torch.cat([left, right], -1)).squeeze(-1).sigmoid() @ x / LENGTH
        penalty = 0
        for row in x.flatten(0, 1)[:200]:  # loop
            penalty = penalty + row.square().mean()
        logits = self.head(x)  # logits
        return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)) + penalty / 1000


ids = torch.tensor([[*range(n % 50 + 1, n % 50 + 21)] + [0] * 44 for n in range(1600)])  # padding
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for inputs, labels in DataLoader(TensorDataset(ids, ids.masked_fill(ids == 0, -100)), ROWS):
    model(inputs, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
