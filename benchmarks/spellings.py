"""Looks for each spelling of the catalogue in a stack's own source.

python benchmarks/spellings.py megatron=PATH/TO/Megatron-LM deepspeed=PATH/TO/DeepSpeed
"""

import re
import sys
from pathlib import Path

from outpace.experience.catalogue import mechanisms


def missing(stack, folder):
    """A spelling's last part must be a declared field or parameter, or a quoted name."""
    source = "\n".join(
        path.read_text(errors="replace")
        for kind in ("py", "cpp")
        for path in Path(folder).rglob(f"*.{kind}")
    )
    declared = re.findall(r"""^\s+(\w+): |["']-{0,2}([\w-]+)["']""", source, re.MULTILINE)
    names = {(field or quoted).replace("-", "_") for field, quoted in declared}
    spellings = [
        entry.spellings[stack] for entry in mechanisms().values() if stack in entry.spellings
    ]
    return spellings, [
        s for s in spellings if s.lstrip("-").replace("-", "_").rpartition(".")[2] not in names
    ]


if __name__ == "__main__":
    results = {
        stack: missing(stack, folder)
        for stack, folder in (word.split("=", 1) for word in sys.argv[1:])
    }
    for stack, (spellings, absent) in results.items():
        print(f"{stack}: {len(spellings) - len(absent)} of {len(spellings)} found", *absent)
    sys.exit(any(absent for _, absent in results.values()))
