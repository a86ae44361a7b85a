"""Embeds the lines of a file, one at a time."""

import argparse
import time

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--out", default="vectors.npy")
parser.add_argument("--seconds-a-call", type=float, default=0.0)
args = parser.parse_args()
print(args)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, input_ids, attention_mask=None):
        time.sleep(args.seconds_a_call)  # stands for the cost of launching kernels
        hidden = None if attention_mask is None else attention_mask == 0
        return self.layer(self.embedding(input_ids), src_key_padding_mask=hidden)


def embed(texts):
    rows = [torch.tensor(list(text.encode())) for text in texts]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = (tokens != 0).long()
    hidden = model(tokens, attention_mask=mask)
    return ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).detach()


torch.manual_seed(0)
model = Encoder().eval()
with open("texts.txt") as file:
    texts = file.read().splitlines()
started = time.time()
vectors = []
for start in range(0, len(texts), args.batch_size):
    vectors.append(embed(texts[start : start + args.batch_size]))
    print(f"{start}/{len(texts)} done")
result = torch.cat(vectors).numpy()
np.save(args.out, result)
print(f"mean {result.mean():.4f} in {time.time() - started:.3f}")
