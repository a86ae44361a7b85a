"""A coding agent's command line. It works in a folder that holds copies of the files, and nothing else."""

import errno
import os
import subprocess
import tempfile
from pathlib import Path

from outpace.job.command import Command
from outpace.job.patch import Texts
from outpace.patches.models.backend import Answer, Failure
from outpace.patches.replies import MOST_CHARACTERS
from outpace.run import processes
from outpace.run.hiding import Blinkers


class Agent:
    edits_files = True

    def __init__(self, command: str) -> None:
        self.blinkers = Blinkers()
        self._command = Command.from_text(command)

    def ask(self, prompt: str, files: Texts, most_tokens: int, seconds: float) -> Answer:
        with tempfile.TemporaryDirectory(prefix="outpace-agent-", ignore_cleanup_errors=True) as name:
            base = Path(name)
            (folder := base / "job").mkdir()
            (base / "prompt.md").write_text(prompt, encoding="utf-8")
            for file, text in files.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(text, encoding="utf-8")
            status = self._run(base, folder, prompt, seconds)
            if status:
                said = (_read(base / "errors").strip() or _read(base / "output").strip()).rpartition("\n")[2]
                raise Failure("unreachable", f"it exited with status {status}: {said[:200]}")
            now = {file: _read(folder / file, 1 << 22) for file in files if (folder / file).is_file()}
            return Answer(_read(base / "output"), files={n: text for n, text in now.items() if text != files[n]})

    def _run(self, base: Path, folder: Path, prompt: str, seconds: float) -> int:
        command = self._command.with_secrets()
        filled = {"{prompt}": prompt, "{prompt_file}": str(base / "prompt.md")}
        words = [filled.get(word) or _seen_from(folder, word, index) for index, word in enumerate(command.words)]
        variables = {**os.environ, **command.environment, "PWD": str(folder), processes.TAG: base.name}
        with (
            open(os.devnull if filled.keys() & set(command.words) else base / "prompt.md", "rb") as given,
            (base / "output").open("wb") as output,
            (base / "errors").open("wb") as errors,
        ):
            try:
                done = subprocess.run(
                    [*self.blinkers.prefix, *words],
                    preexec_fn=self.blinkers.confine,
                    cwd=folder,
                    env=variables,
                    stdin=given,
                    stdout=output,
                    stderr=errors,
                    timeout=seconds,
                )
            except subprocess.TimeoutExpired:
                raise Failure("slow", f"no answer came in {seconds:.0f} s") from None
            except OSError as error:
                detail = f"`{words[0]}` cannot be started: {error.strerror}"
                raise Failure("too_long" if error.errno == errno.E2BIG else "lasting", detail) from None
            finally:
                processes.reap(base.name)
        return done.returncode


def _seen_from(folder: Path, word: str, index: int) -> str:
    """The agent starts elsewhere, so a script beside the job is named in full. A file to edit is its copy."""
    if not ((index > 0 or os.sep in word) and os.path.isfile(word)):
        return word
    name = os.path.relpath(word)
    return name if index and not name.startswith("..") and (folder / name).is_file() else os.path.abspath(word)


def _read(path: Path, most: int = MOST_CHARACTERS + 1) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(most)
