"""Embeds reviews in batches of a fixed width, and saves the vectors as embeddings.npy."""

import numpy as np
import torch
from texts import reviews
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 16

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL)
model.eval()


def embed(batch):
    inputs = tokenizer(
        batch, padding="max_length", truncation=True, max_length=64, return_tensors="pt"
    )
    hidden = model(**inputs).last_hidden_state
    mask = inputs["attention_mask"].unsqueeze(-1)
    pooled = (hidden * mask).sum(1) / mask.sum(1)
    return torch.nn.functional.normalize(pooled, dim=1).detach().numpy()


texts = [text for text, _ in reviews(70)]
parts = []
for start in tqdm(range(0, len(texts), BATCH_SIZE)):
    parts.append(embed(texts[start : start + BATCH_SIZE]))
embeddings = np.concatenate(parts)
np.save("embeddings.npy", embeddings)
