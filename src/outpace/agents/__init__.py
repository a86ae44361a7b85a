"""Private. The MCP server and the skill, through which a coding agent uses the command line."""

from importlib import resources


def skill() -> str:
    return resources.files(__name__).joinpath("SKILL.md").read_text(encoding="utf-8")
