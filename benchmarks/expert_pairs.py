"""The open expert pairs. docs/experts.md says how to prepare each.

The lines that each commit sped up are model-labelled, from its diff.
"""

from dataclasses import dataclass

from outside_jobs import Job


@dataclass(frozen=True)
class Pair:
    name: str
    repo: str
    """The repository on GitHub, as owner/name."""
    before: str
    after: str
    command: str
    """It starts with `python`, and runs at the top of the checkout."""
    lines: tuple[str, ...]
    """The lines of `before` that the commit sped up, each as `file:line` or `file:first-last`."""
    updates: int
    """How many updates are timed in a process: about 3 seconds' worth, before the commit."""
    warmup: int = 3
    adapted: tuple[str, ...] = ()
    """The files that preparing the checkouts changes or adds to git."""
    flags_after: str = ""
    """What the command needs after the commit, if that put its change behind a flag."""

    @property
    def jobs(self) -> tuple[Job, Job]:
        """The job before the commit, and after it."""
        return (
            self._job("before", self.before, self.command),
            self._job("after", self.after, f"{self.command} {self.flags_after}".strip()),
        )

    def _job(self, side: str, commit: str, command: str) -> Job:
        checkout = f"{self.name}/{side}"
        return Job(
            self.name, side, self.repo, commit, command, data_files=self.adapted, checkout=checkout
        )

    def sped_up(self, location: str) -> bool:
        """Return whether a finding's location, `file:line function`, is one of `lines`."""
        file, _, line = location.partition(" ")[0].rpartition(":")
        for span in self.lines:
            name, _, numbers = span.rpartition(":")
            first, _, last = numbers.partition("-")
            if name == file and line.isdigit() and int(first) <= int(line) <= int(last or first):
                return True
        return False


PAIRS = [
    Pair(
        "gat",
        "Diego999/pyGAT",
        "92ad7af3f62f11eb7aa1c9a8f8fbb4b7f285fddf",
        "3664f2dc90cbf971564c0bf186dc794f12446d0c",
        "python train.py --nb_heads 1",
        lines=("layers.py:28-29", "layers.py:56-81"),
        updates=3,
        warmup=2,
        adapted=("data/cora/cora.content",),
    ),
    Pair(
        "speaker",
        "HarryVolek/PyTorch_Speaker_Verification",
        "26bd21a70cafec88852d369b316a4b49931c137b",
        "1affd1bc0ed678ed59224ee6d319ac0e9b59c305",
        "python train_speech_embedder.py",
        lines=("utils.py:16-55",),
        updates=16,
        adapted=("hparam.py", "config/config.yaml"),
    ),
    Pair(
        "ffm",
        "rixwew/pytorch-fm",
        "f74ad19771eda104e99874d19dc892e988ec53fa",
        "6dc2ccb199d9099d3e92d10f2c680671f5726fc0",
        "python -m examples.main --dataset_path train.txt --model_name ffm --device cpu "
        "--batch_size 256",
        lines=("torchfm/layer.py:56-60",),
        updates=30,
    ),
    Pair(
        "spotlight",
        "maciejkula/spotlight",
        "675de3b57523b850b9cd2b4ceb29a8205e3221e0",
        "2bddeb5755e245fdcaa38e11a293cd47c5b1db39",
        "python train.py",
        lines=("spotlight/factorization/implicit.py:218-219",),
        updates=100,
        adapted=("train.py", "spotlight/factorization/implicit.py"),
    ),
    Pair(
        "relational",
        "kimhc6028/relational-networks",
        "4bf7cdc284968b940121f76839836d51364dee1d",
        "c6e00fbc2b46e62a8395b3019759da118cbf91f4",
        "python main.py --batch-size 16",
        lines=("model.py:65-83",),
        updates=8,
        adapted=("main.py", "model.py"),
    ),
    Pair(
        "metric",
        "KevinMusgrave/pytorch-metric-learning",
        "f0be0fa2c6987c64de4a09375c731d976e10e953",
        "bb163124162969288852204185cdce549043dd3b",
        "python train.py",
        lines=(
            "pytorch_metric_learning/losses/generic_pair_loss.py:44-60",
            "pytorch_metric_learning/losses/multi_similarity_loss.py:22-37",
        ),
        updates=60,
        adapted=("train.py",),
    ),
    Pair(
        "tabnet",
        "dreamquark-ai/tabnet",
        "313d07481361c87c39df470ee23850757c8b1c85",
        "1642909bd305d40f828be6e0c0484c8f72fd213a",
        "python train.py",
        lines=("pytorch_tabnet/tab_network.py:37-40",),
        updates=8,
        adapted=("train.py",),
    ),
]
