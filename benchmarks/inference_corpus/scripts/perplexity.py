"""Scores reviews with a language model, saves the scores as scores.pt, and prints a summary."""

import torch
import torch.nn.functional as F
from texts import reviews
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
model.eval()


@torch.no_grad()
def mean_losses(texts):
    losses = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        logits = model(ids).logits
        losses.append(F.cross_entropy(logits[0, :-1], ids[0, 1:]))
    return torch.stack(losses)


losses = mean_losses([text for text, _ in reviews(12)])
torch.save({"loss": losses, "perplexity": losses.exp()}, "scores.pt")
print(f"mean perplexity: {losses.exp().mean():.2f}")
