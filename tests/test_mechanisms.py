import dataclasses

import pytest

from outpace.engine.tunables import Tunables
from outpace.experience.catalogue import dimension, mechanisms
from outpace.job import discovery
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.kinds import Metric
from outpace.job.layout import Layout
from outpace.journal.records import Options


def test_the_catalogue_is_listed_without_a_job_and_its_priors_are_labelled(project):
    listed = project.outpace("mechanisms", "--json").json["mechanisms"]
    assert len({entry["name"] for entry in listed}) >= 75
    assert {(entry["prior"]["source"], entry["applies"]) for entry in listed} == {
        ("model-written estimate", None)
    }
    assert not (project.folder / ".outpace").exists()


def test_the_spellings_of_the_trainer_are_its_own_fields():
    from transformers import TrainingArguments

    spelt = {
        entry.spellings["transformers"]
        for entry in mechanisms().values()
        if "transformers" in entry.spellings
    }
    assert spelt and spelt <= {field.name for field in dataclasses.fields(TrainingArguments)}


@pytest.mark.parametrize(
    ("spelling", "key", "amounts"),
    [
        ("--overlap-grad-reduce", "overlap_gradient_reduction", (0, 1)),
        ("--no-rope-fusion", "fused_rotary", (1, 0)),
    ],
)
def test_a_stacks_spelling_gets_its_mechanism(spelling, key, amounts):
    found = dimension("a", [False, True], [spelling], set())
    assert (found.key, found.amounts) == (key, amounts)


def test_another_recipe_is_searched_only_at_its_level_and_against_a_score(tmp_path):
    command = Command.from_text("python t.py --data-order random --gradient-compression none")
    job = discovery.discover(Facts(Layout.of(tmp_path, command), Description(ranks=2)))
    scored = job.with_work({"metric": Metric(name="loss")})

    def searched(job, level):
        return {
            found.name for found in Tunables(tmp_path, job, Options(allow=level), []).dimensions
        }

    assert searched(job, "quality") == searched(scored, "precision") == set()
    assert searched(scored, "quality") == {"data_order", "gradient_compression"}


@pytest.mark.slow
def test_each_mechanism_applies_to_a_job_or_says_why_not(project):
    project.add(
        "tiny.py",
        "args = parser",
        "parser.add_argument('--packing', action='store_true')\nargs = parser",
    )
    listed = project.outpace("mechanisms", "--json", "--", "python", "tiny.py").json["mechanisms"]
    found = {entry["name"]: (entry["applies"], entry["why"]) for entry in listed}
    assert found["micro_batch"] == (True, "searched, as --batch-size")
    assert found["packing"][0] and "declare it" in found["packing"][1]
    assert found["liger"] == (False, "needs an accelerator")
    assert found["tensor_parallel"] == (False, "needs 2 ranks or more")
    assert found["tiled_mlp"] == (False, "the job has no option for it")
