"""The base of the samplers in `ordering` and `volume`.

It handles several ranks, resuming, and Hugging Face's Trainer.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

__all__ = ["ResumableSampler", "use_in_trainer"]


class ResumableSampler(Sampler[int]):
    """Deals one order out to the ranks in turn, leaving out up to `ranks - 1` samples at its end.

    `state_dict` counts what was handed out. With loader workers that is ahead of what was trained
    on, so save `{**state, "position": samples trained on by this rank}`, or use torchdata's
    `StatefulDataLoader`.
    """

    def __init__(self, length: int, rank: int, ranks: int) -> None:
        if not 0 <= rank < ranks:
            raise ValueError(f"rank must be from 0 to {ranks - 1}, not {rank}")
        self.rank = rank
        self.ranks = ranks
        self._length = length // ranks
        self._position = 0
        self._start = 0

    def _at(self, position: int) -> int:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        self._position = self._start
        self._start = 0
        while self._position < self._length:
            self._position += 1
            yield self._at((self._position - 1) * self.ranks + self.rank)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from the saved position. Later passes start from 0."""
        self._position = state["position"]
        self._start = state["position"]


def use_in_trainer(trainer: Any, sampler: ResumableSampler) -> None:
    """Make a Hugging Face Trainer use `sampler`, which must have `ranks=1`.

    The Trainer itself deals batches to its ranks, and skips those that it has seen when it resumes.
    """
    if sampler.ranks != 1:
        raise ValueError(f"a Trainer's sampler must have ranks=1, not {sampler.ranks}")
    trainer._get_train_sampler = lambda *_: sampler
