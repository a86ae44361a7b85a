"""The extra isolation of code that a model wrote: no keys, evidence, shared caches or network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from outpace.experience.bank import home as outpace_home
from outpace.job.variant import content_of
from outpace.redaction import is_secret_name
from outpace.run.isolation.environment import hugging_face_home

_KEY_FOLDERS = (
    ".ssh",
    ".gnupg",
    ".aws",
    ".azure",
    ".config",
    ".docker",
    ".kube",
    ".claude",
    ".codex",
    ".gemini",
)
_PRIVATE_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "VLLM_CACHE_ROOT",
    "SGLANG_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)
_ASSIGNMENT = re.compile(rb"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=.*$", re.MULTILINE)


def hidden(project: Path, scratch: Path, more: Sequence[Path]) -> list[Path]:
    """Return the topmost paths to hide: secrets, Outpace's own folders, and `more`."""
    home = Path.home()
    hub = hugging_face_home(os.environ)
    paths = [
        project / ".outpace",
        scratch,
        outpace_home(),
        hub / "token",
        hub / "stored_tokens",
        *more,
    ]
    # Shell start-up files export keys, and histories hold them.
    paths += [
        *(home / name for name in _KEY_FOLDERS),
        *(path for path in home.glob(".*") if path.is_file()),
    ]
    found = sorted({path.resolve() for path in paths if os.path.exists(path)})
    found = [
        path
        for path in found
        if not project.is_relative_to(path) and (path.is_dir() or path.is_file())
    ]
    return [path for path in found if not any(other in path.parents for other in found)]


def without_keys(project: Path) -> dict[str, bytes | None]:
    """Return the project's `.env` without its secrets, since the job may need the rest."""
    content = content_of(project / ".env")
    if content is None:
        return {}
    kept = _ASSIGNMENT.sub(
        lambda line: b"" if is_secret_name(line[1].decode()) else line[0], content
    )
    return {".env": kept}


def variables(inherited: dict[str, str], own: dict[str, str], cache: Path) -> dict[str, str]:
    """Return a sealed launch's environment: offline, with private caches and without secrets.

    `own` holds the variables that the job's command sets, which are kept even if they are secret.
    """
    kept = {
        name: value for name, value in inherited.items() if name in own or not is_secret_name(name)
    }
    offline = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {**kept, **offline, **{name: str(cache / name.lower()) for name in _PRIVATE_CACHES}}
