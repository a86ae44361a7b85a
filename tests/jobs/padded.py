"""A language model whose rows are padded to a fixed length, its own or one of transformers."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
WORDS, WIDTH, LENGTH, PAD = 50, 16, 48, 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layer = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids))[0])


is_real = torch.arange(LENGTH) < torch.randint(4, 20, (4000, 1))
rows = torch.randint(2, WORDS, is_real.shape).where(is_real, PAD)
if "transformers" in sys.argv:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes))
else:
    model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, (x, y) in enumerate(DataLoader(TensorDataset(rows[:, :-1], rows[:, 1:]), 4)):
    if "transformers" in sys.argv:
        labels = x.masked_fill(x == PAD, -100)
        loss = model(input_ids=x, attention_mask=(x != PAD).long(), labels=labels).loss
    else:
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), ignore_index=PAD)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 900:
        break
