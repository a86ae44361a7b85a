"""Evaluates a sentiment model with a DataLoader. Its only result is the accuracy that it prints."""

import torch
from texts import reviews
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL)
model.eval()


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    return tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)


dataset = reviews(36)
loader = DataLoader(dataset, batch_size=8, collate_fn=collate)
correct = 0
total = 0
with torch.no_grad():
    for inputs, labels in loader:
        predictions = model(**inputs).logits.argmax(-1)
        correct += int((predictions == labels).sum())
        total += len(labels)
print(f"accuracy: {correct / total:.4f}")
