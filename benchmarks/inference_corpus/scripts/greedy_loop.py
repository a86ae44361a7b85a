"""Completes prompts with its own greedy loop and no cache, and writes completions.jsonl."""

import json

import torch
from texts import PROMPTS
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 8

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
model.eval()


@torch.no_grad()
def complete(prompt):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    for _ in range(NEW_TOKENS):
        logits = model(ids, use_cache=False).logits
        token = logits[:, -1].argmax(-1, keepdim=True)
        ids = torch.cat([ids, token], dim=1)
        if token.item() == tokenizer.eos_token_id:
            break
    return tokenizer.decode(ids[0], skip_special_tokens=True)


with open("completions.jsonl", "w") as file:
    for number, prompt in enumerate(PROMPTS[:3]):
        file.write(json.dumps({"id": number, "text": complete(prompt)}) + "\n")
        print(f"{number + 1} done", flush=True)
