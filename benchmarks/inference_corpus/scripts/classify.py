"""Classifies reviews one at a time, writes predictions.csv, and prints how long that took."""

import csv
import time

import torch
from texts import reviews
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL)
model.eval()


def predict(texts):
    rows = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        rows.append(model(**inputs).logits[0])
    return torch.stack(rows)


texts = [text for text, _ in reviews(30)]
started = time.perf_counter()
with torch.no_grad():
    probabilities = predict(texts).softmax(-1)
seconds = time.perf_counter() - started

with open("predictions.csv", "w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["text", "label", "confidence"])
    for text, row in zip(texts, probabilities, strict=True):
        writer.writerow([text, model.config.id2label[int(row.argmax())], float(row.max())])
print(f"Classified {len(texts)} reviews in {seconds:.2f} s ({len(texts) / seconds:.1f} per second)")
