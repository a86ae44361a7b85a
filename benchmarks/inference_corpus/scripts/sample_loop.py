"""Samples text with its own loop from a fixed seed, and prints it."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
SAMPLES = 3
NEW_TOKENS = 8
TEMPERATURE = 0.8

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
model.eval()


@torch.no_grad()
def sample(ids):
    for _ in range(NEW_TOKENS):
        logits = model(ids, use_cache=False).logits
        probabilities = (logits[:, -1] / TEMPERATURE).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(probabilities, 1)], dim=1)
    return ids


prompt = tokenizer("The city council voted to", return_tensors="pt").input_ids
for row in [sample(prompt)[0] for _ in range(SAMPLES)]:
    print(tokenizer.decode(row))
    print("=" * 20)
