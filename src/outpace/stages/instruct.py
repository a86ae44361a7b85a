"""Puts the user's plain-language instruction into force, and says how it was read."""

from outpace.errors import OutpaceError
from outpace.job.restrictions import TOPICS
from outpace.journal.records import Setup
from outpace.patches import instruction
from outpace.patches.models.model import Model
from outpace.redaction import redact
from outpace.workloads.context import Context


def instruct(context: Context, text: str | None, model: Model | None) -> None:
    if not text:
        return
    setup = context.run.require("setup", Setup)
    found, unclear, wishes = instruction.read(redact(text.encode(errors="replace").decode()), setup.job, model)
    if unclear and not model:
        raise OutpaceError(
            f'Outpace cannot tell what "{unclear[0]}" rules out, so it tried nothing.',
            f"Name a file, a setting, a memory size, or one of: {', '.join(TOPICS)}. Or let a --model read it.",
        )
    setup.options.restrictions = setup.options.restrictions.joined(found)
    setup.options = setup.options.narrowed()
    context.run.put("setup", setup)
    context.progress.done(f"the instruction is read as: {'; '.join(found.described) or 'no limit'}")
    for clause in (*unclear, *wishes):
        fate = "is passed on to the model, and no rule enforces it" if model else "sets no limit, and is not used"
        context.progress.done(f'"{clause}" {fate}')
