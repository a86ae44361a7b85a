"""Experience as files: Outpace's own JSON, which a team passes around, and sweeps."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from outpace.errors import OutpaceError
from outpace.experience import spreadsheet, sweeps
from outpace.experience.study import Study

FORMAT = 1
_NEXT_STEP = "Export it again with `outpace experience export`."


class _Export(BaseModel):
    format: int
    studies: list[Study]


def text(studies: list[Study]) -> str:
    """Return the studies as JSON with one study a line, so that the file merges well in git."""
    lines = ",\n".join(
        json.dumps(study.model_dump(mode="json", exclude_defaults=True)) for study in studies
    )
    return f'{{"format": {FORMAT}, "studies": [\n{lines}\n]}}\n'


def read(path: Path) -> list[Study]:
    """Read the studies from a JSON export, or from a sweep's table."""
    content = spreadsheet.read_text(path)
    if not content.lstrip().startswith("{"):
        return [task.study() for task in sweeps.parse(path, content)]
    try:
        data = json.loads(content)
        if type(data.get("format")) is int and data["format"] > FORMAT:
            raise OutpaceError(
                f"{path.name} has format {data['format']}, and this Outpace reads up to {FORMAT}.",
                "Upgrade Outpace.",
            )
        return _Export.model_validate(data).studies
    except json.JSONDecodeError as error:
        raise OutpaceError(f"{path.name}, line {error.lineno}: {error.msg}.", _NEXT_STEP) from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise OutpaceError(
            f"{path.name}: {'.'.join(map(str, problem['loc']))!r}: {problem['msg']}.", _NEXT_STEP
        ) from None
    except (RecursionError, ValueError):
        raise OutpaceError(
            f"{path.name} is nested too deeply, or holds a number too long.", _NEXT_STEP
        ) from None
