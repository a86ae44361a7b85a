"""A tagger whose loss is in its caller, and whose optimizer is chosen by name."""

import torch
from torch import nn

torch.set_num_threads(1)
WORDS, WIDTH, RULE = 500, 32, "Adagrad"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.mixer = nn.Conv1d(WIDTH, WIDTH, kernel_size=1)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.dropout(self.mixer(self.embedding(ids).transpose(1, 2)))
        x = torch.distributions.Normal(x, 0.1).rsample()
        return self.head(x.transpose(1, 2).tanh())


model = Tagger()
criterion = nn.CrossEntropyLoss(ignore_index=0)
optimizer = getattr(torch.optim, RULE)(model.parameters(), lr=0.01)
for _ in range(1000):
    ids = torch.randint(1, WORDS, (16, 64))
    tags = ids * (ids % 4 == 0)
    logits = model(ids)
    loss = criterion(logits.view(-1, WORDS), tags.view(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
