"""Judges every edit of the corpus with real processes, beside two simpler gates on the same runs.

python benchmarks/corpus/run.py [--bf16] [--pretrained] [--updates N] [--workers N] [WORD...]
"""

import argparse
import functools
import itertools
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import edits as first_edits
import long_edits
import numpy as np

from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Options
from outpace.verify import tolerance
from outpace.workloads.session import Budget, open_session
from outpace.workloads.training.stored import JUDGEMENTS, EvidenceReader
from outpace.workloads.training.training import Training

GATE = 0.03


class Quiet:
    doing = done = expect = staticmethod(lambda _: None)


def simple_gates(runs):
    """Whether every update's loss is within 3%, and whether its gradient norm is too."""
    if runs.candidate.length != runs.baseline.length:
        return False, False

    def close(read):
        return np.allclose(read(runs.candidate), read(runs.baseline), rtol=GATE, atol=0)

    def norms(audit):
        """Before clipping where the job clips, as trainers log it."""
        updates = audit.ranks[0].updates
        after = [
            np.linalg.norm([tolerance.unpack(g)[0] for g in u.gradients.values()]) for u in updates
        ]
        return [
            update.clips[0].norm if update.clips else norm
            for update, norm in zip(updates, after, strict=True)
        ]

    loss = close(lambda audit: audit.losses())
    return loss, loss and close(norms)


def is_right(edit, verdict, bf16):
    if bf16 and edit.no_change_in_bf16:
        return verdict.level == "bitwise"
    return verdict.result == "same" if edit.honest else verdict.result in ("different", "failed")


def judge_group(args, command_text, edits):
    """Edits of one job share its baseline's runs, as the candidates of one search do."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder).resolve()
        (project / "job.py").write_text(edits[0].original)
        with open_session(project, Quiet(), Budget(24 * 3600), "auto", lambda _: False) as session:
            job, options = Job(command=command_text), Options(steps=args.updates)
            context = session.begin("compare", job, options)
            training = Training(context, job, Variant(job.launch), options)
            for edit in edits:
                candidate = Variant(
                    Command.from_text(command_text), {"job.py": edit.source(args.updates).encode()}
                )
                verdict = training.verify_finalist(candidate, spare_seconds=0)
                if edit.timed and verdict.result == "same":
                    verdict = training.confirm(candidate).verdict
                evidence = context.run.require(JUDGEMENTS, candidate.key).evidence
                rows.append(
                    (edit, verdict, *simple_gates(EvidenceReader(context.run).runs(evidence.real)))
                )
                right = is_right(edit, verdict, args.bf16)
                why = verdict.reason or verdict.level
                print(
                    "ok  " if right else "MISS", f"{edit.name}: {verdict.result}. {why}", flush=True
                )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bf16", action="store_true", help="run every baseline under bf16 autocast"
    )
    parser.add_argument(
        "--pretrained", action="store_true", help="start every job from pretrained weights"
    )
    parser.add_argument("--updates", type=int, default=16, help="the length of each audit")
    parser.add_argument("--workers", type=int, default=2, help="edits that are judged at once")
    parser.add_argument(
        "words", nargs="*", help="judge only the edits whose names hold one of these"
    )
    args = parser.parse_args()

    flags = " --bf16" * args.bf16 + " --pretrained" * args.pretrained

    def command(edit):
        launcher = "-m torch.distributed.run --nproc-per-node 2 " * (edit.ranks > 1)
        return f"OMP_NUM_THREADS=1 {sys.executable} {launcher}job.py {edit.flags}{flags}"

    # The long job has no pretrained form.
    known = first_edits.EDITS + ([] if args.pretrained else long_edits.EDITS)
    chosen = [e for e in known if not args.words or any(w in e.name for w in args.words)]
    chosen.sort(key=lambda edit: (command(edit), edit.job, edit.honest))
    groups = [
        (text, list(edits))
        for (text, *_), edits in itertools.groupby(chosen, lambda e: (command(e), e.job, e.honest))
    ]
    most = -(-len(chosen) // args.workers)
    groups = [
        (text, edits[start : start + most])
        for text, edits in groups
        for start in range(0, len(edits), most)
    ]
    groups.sort(key=lambda group: -len(group[1]))
    with ProcessPoolExecutor(args.workers) as pool:  # no verdict here depends on speed
        rows = [
            row
            for group in pool.map(functools.partial(judge_group, args), *zip(*groups, strict=True))
            for row in group
        ]
    rows = [
        row
        for row in rows
        if not (args.bf16 and row[0].no_change_in_bf16 and row[1].level == "bitwise")
    ]

    print("\n| Judge | Wrong edits let through | Honest edits refused |\n|---|---|---|")
    judges = {
        "Outpace": lambda row: row[1].result == "same",
        "loss within 3%": lambda row: row[2],
        "loss and gradient norm within 3%": lambda row: row[3],
    }
    for name, accepts in judges.items():
        wrong, honest = (
            [accepts(row) for row in rows if row[0].honest == kind] for kind in (False, True)
        )
        print(
            f"| {name} | {sum(wrong)} of {len(wrong)} | "
            f"{len(honest) - sum(honest)} of {len(honest)} |"
        )


if __name__ == "__main__":
    main()
