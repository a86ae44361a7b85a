"""`apply` hands over what a released Outpace measured.

This holds even where the current version writes that setting elsewhere.
"""

import pytest

from outpace.job import variant
from outpace.job.spec import Job, Setting
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Change, Options, Outcome, Setup
from outpace.journal.store import open_journal


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_value_that_was_replaced_at_its_use_is_applied_there(project, end):
    before = f"BS=4{end}python train.py --batch-size $BS{end}"
    measured = before.replace("$BS", "8").encode()
    script = project.write("run.sh", before)
    project.write("train.py", "")
    setting = Setting(flag="--batch-size", file="run.sh", current=4, values=[8])
    job = Job(command="bash run.sh", settings={"batch": setting}, editable=["train.py"])
    sources = variant.hashes(project.folder, ["run.sh"])
    outcome = Outcome(
        result="same",
        checks=[],
        command=job.command,
        changes=[Change(name="batch", before=4, after=8)],
        patch=variant.diff(
            project.folder, Variant(job.launch), Variant(job.launch, {"run.sh": measured})
        ),
        files={"run.sh": variant.sha256(measured)},
    )
    with open_journal(project.folder, exclusive=True) as journal:
        run = journal.start("optimize")
        run.put(
            tables.SETUP,
            Setup(
                job=job,
                options=Options(),
                isolation="copy",
                outpace_version="0.1.0",
                sources=sources,
            ),
        )
        run.put(tables.OUTCOME, outcome)
    done = project.outpace("apply")
    assert (done.code, script.read_bytes()) == (0, measured), done.stderr
