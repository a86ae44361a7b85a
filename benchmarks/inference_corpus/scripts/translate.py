"""Translates reviews into German by beam search, one at a time, and writes german.txt."""

from pathlib import Path

from texts import reviews
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

MODEL = "google-t5/t5-small"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)


def translate(batch):
    prompts = [f"translate English to German: {text}" for text in batch]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, num_beams=3, max_new_tokens=32)
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


texts = [text for text, _ in reviews(20) if len(text) < 60][:4]
lines = [translate([text])[0] for text in texts]
Path("german.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
