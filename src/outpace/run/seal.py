"""What code that a model wrote is kept from, beyond what every trial is: keys, evidence, caches and the network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from outpace.experience.bank import home as outpace_home
from outpace.job.variant import content_of
from outpace.redaction import is_secret_name
from outpace.run.environment import hugging_face_home

_KEY_FOLDERS = (".ssh", ".gnupg", ".aws", ".azure", ".config", ".docker", ".kube", ".claude", ".codex", ".gemini")
_PRIVATE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
_ASSIGNMENT = re.compile(rb"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=.*$", re.MULTILINE)


def hidden(project: Path, scratch: Path, more: Sequence[Path]) -> list[Path]:
    home, hub = Path.home(), hugging_face_home(os.environ)
    paths = [project / ".outpace", scratch, outpace_home(), hub / "token", hub / "stored_tokens", *more]
    # Shell start-up files export keys, and histories hold them.
    paths += [*(home / name for name in _KEY_FOLDERS), *(path for path in home.glob(".*") if path.is_file())]
    found = sorted({path.resolve() for path in paths if os.path.exists(path)})
    found = [path for path in found if not project.is_relative_to(path) and (path.is_dir() or path.is_file())]
    return [path for path in found if not any(other in path.parents for other in found)]


def without_keys(project: Path) -> dict[str, bytes | None]:
    """The job may need the rest of its `.env`."""
    content = content_of(project / ".env")
    if content is None:
        return {}
    return {".env": _ASSIGNMENT.sub(lambda line: b"" if is_secret_name(line[1].decode()) else line[0], content)}


def variables(inherited: dict[str, str], own: dict[str, str], cache: Path) -> dict[str, str]:
    """`own` are those that the job's command sets."""
    kept = {name: value for name, value in inherited.items() if name in own or not is_secret_name(name)}
    offline = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {**kept, **offline, **{name: str(cache / name.lower()) for name in _PRIVATE_CACHES}}
