"""Which of the catalogue's mechanisms apply to a job, and why the others do not."""

from outpace.engine.tunables import Tunables
from outpace.experience.catalogue import Mechanism, mechanisms, plain_name
from outpace.job import discovery, yaml_file
from outpace.job.command import Command
from outpace.job.facts import Option
from outpace.journal.records import Options
from outpace.patches.rewrites import REWRITES
from outpace.workloads.session import Session
from outpace.workloads.training.observing import observed_facts

Standing = tuple[bool, str]
"""Whether a mechanism applies, and a phrase that says how or why not."""


def standings(session: Session, command: Command) -> dict[str, Standing]:
    written = yaml_file.of_project(session.project)
    facts = observed_facts(session, command, written)
    job = written if written.command and written.launch == command else discovery.discover(facts)
    tunables = Tunables(session.project, job, Options(allow="precision"), [])
    searched = {
        dimension.key: job.settings[dimension.name].spelling for dimension in tunables.dimensions
    }
    options = [option for option in discovery.options_of(facts).values() if option.passed]
    found = {}
    for name, mechanism in mechanisms().items():
        if name in searched:
            found[name] = True, f"searched, as {searched[name]}"
        elif lacking := discovery.unmet(mechanism, facts.description):
            found[name] = False, f"needs {lacking}"
        else:
            found[name] = _without_a_setting(name, mechanism, options)
    return found


def _without_a_setting(name: str, mechanism: Mechanism, options: list[Option]) -> Standing:
    for option in options:
        if mechanism.is_named(plain_name(option.name)):
            condition = f" It needs {mechanism.needs}." if mechanism.needs else ""
            return (
                True,
                f"the job has the option {option.name}: "
                f"declare it in outpace.yaml to search it.{condition}",
            )
    if rewrite := next((rewrite for rewrite in REWRITES if rewrite.mechanism == name), None):
        return (
            False,
            f"the job has no option for it; `doctor` shows whether the rewrite {rewrite.name} fits",
        )
    return False, "the job has no option for it"
