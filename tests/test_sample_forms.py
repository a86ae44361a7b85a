"""Samples reach a model in other forms than tensors."""

import dataclasses
from collections import UserDict

import numpy as np
import pytest
import torch

from outpace.probe.auditing import batches


@dataclasses.dataclass
class Fields:
    name: str
    features: torch.Tensor


class Graph:
    """Holds its tensors as PyTorch Geometric's `Data` does."""

    def __init__(self, features):
        self._store = UserDict(x=features)


def seen(*args, **kwargs):
    batch = batches.empty()
    batches.add(batch, batches.find_input(args, kwargs), args, kwargs)
    return batch


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: np.array(rows, dtype=np.int32),
        lambda rows: np.array(rows, dtype=np.uint16)[:, ::-1],
        lambda rows: np.array(rows, dtype=np.float64),
        lambda rows: {"observations": np.array(rows, dtype=np.float32)},
        lambda rows: rows,
        lambda rows: [str(row) for row in rows],
        lambda rows: np.array([str(row) for row in rows]),
        lambda rows: Fields("batch", torch.tensor(rows)),
        lambda rows: Graph(torch.tensor(rows).float()),
    ],
)
def test_samples_are_counted_and_told_apart(form):
    batch = seen(form([[1, 2], [3, 4], [5, 6]]))
    assert batch["samples"] == 3
    assert batch == seen(form([[1, 2], [3, 4], [5, 6]]))
    assert batch != seen(form([[1, 2], [3, 4], [5, 7]]))


def test_an_array_is_the_same_data_as_its_tensor():
    rows = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert seen(rows, targets=rows + 1) == seen(torch.tensor(rows), targets=torch.tensor(rows + 1))


def test_a_tensor_outranks_what_other_arguments_hold():
    samples = torch.ones(4, 2)
    assert batches.find_input((Graph(torch.ones(9, 2)), [1, 2], samples), {}) is samples
    assert batches.find_input((torch.nn.Linear(2, 2), 3, "train"), {}) is None
