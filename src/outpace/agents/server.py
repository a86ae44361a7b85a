"""The MCP server. Each tool runs an `outpace` command, so an agent gets the very same checks."""

import threading
from pathlib import Path
from typing import Any, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from outpace.agents import skill
from outpace.agents.tasks import LONGEST_WAIT_SECONDS, CommandTask
from outpace.patches import patterns

Answer = dict[str, Any]
_FIRST_WAIT_SECONDS = 2.0
_ROWS = 6
_BULKY = {
    "doctor": (
        "machine",
        "peak_flops",
        "peak_source",
        "interleaved",
        "pair_seconds",
        "phase_shares",
    ),
    "search": (
        "measurement",
        "machine",
        "findings",
        "sources",
        "profile",
        "restrictions",
        "files",
        "patches",
        "notes",
    ),
    "submit": ("patch",),
}


class Tools:
    """The tools that an agent may call. Their docstrings are the descriptions that it reads.

    The constructor's arguments come from the user's own command line, and an agent cannot change
    them.
    """

    def __init__(self, folder: Path, command: str, trusted: bool, isolation: str) -> None:
        self._folder = folder
        self._command = command
        self._trust = ["--trust-patches"] if trusted else []
        self._isolation = [f"--isolation={isolation}"]
        self._task: CommandTask | None = None
        self._lock = threading.Lock()

    def start(
        self,
        command: str = "",
        allow: Literal["bitwise", "rounding", "precision"] = "rounding",
        memory_cap: str = "",
        instruction: str = "",
        lock_files: list[str] | None = None,
        lock_settings: list[str] | None = None,
        lock_topics: list[str] | None = None,
        settings_only: bool = False,
    ) -> Answer:
        """Begin a run: measure the job, and profile it if it trains.

        `command` is as typed in a shell (default: outpace.yaml's). Gives ranked findings, the
        `editable` files, and the `choices`: settings and built-in rewrites. Give the user's limits
        in the `lock_` fields (topics are such as loader, optimizer or compile), and only what fits
        none of them in plain words as `instruction`. From here to `apply`, do not edit the job's
        files.
        """
        command = self._command or command
        flags = _flags(allow=allow, memory_cap=memory_cap, instruction=instruction)
        for flag, names in (
            ("file", lock_files),
            ("setting", lock_settings),
            ("topic", lock_topics),
        ):
            flags += [f"--lock-{flag}={name}" for name in names or ()]
        if settings_only:
            flags.append("--settings-only")
        return self._begin(
            ["doctor", *self._isolation, *flags, *(["--", command] if command else [])]
        )

    def submit(
        self,
        patch: str = "",
        title: str = "",
        why: str = "",
        settings: dict[str, bool | int | float | str] | None = None,
        alone: bool = False,
    ) -> Answer:
        """Try a patch, some of the `choices`, or both, on top of the best trial so far.

        With `alone`, try them on the baseline. `patch` is a unified diff of the job's files as they
        are on disk; its line numbers need not be right. Give one idea a patch. Gives the verdict
        with a rough speedup, or the error, or the first module that departs.
        """
        flags = _flags(patch="-" if patch else "", title=title, why=why)
        if alone:
            flags.append("--alone")
        flags += [f"--set={name}={value}" for name, value in (settings or {}).items()]
        return self._begin(["submit", *self._isolation, *self._trust, *flags], patch)

    def profile(self, patch: str = "", module: str = "") -> Answer:
        """Profile the job with a patch, or time one `module` before and after it.

        The module is given by name or class, and is timed on its real shapes. This spends no trial
        and gives no verdict.
        """
        flags = _flags(patch="-" if patch else "", module=module)
        return self._begin(["profile", *self._isolation, *self._trust, *flags], patch)

    def search(self, trials: int = 6, time: str = "30m") -> Answer:
        """Try up to `trials` more combinations of settings and patches, then confirm the best.

        Outpace chooses them. Only this gives a speedup to report. With 0 trials it just confirms.
        """
        total = len(self.status().get("trials", [])) + max(trials, 0)
        flags = [*self._isolation, *self._trust, f"--trials={total}", f"--time={time}"]
        return self._begin(["search", "--resume", *flags])

    def apply(self, branch: str = "", undo: bool = False) -> Answer:
        """Write the confirmed patch into the user's files or a new git branch, or take it back.

        Ask the user first.
        """
        if not undo and not self.status().get("finished"):
            raise ToolError("The latest run has no confirmed result. Call `search` first.")
        flags = _flags(branch=branch)
        if undo:
            flags.append("--undo")
        return self._begin(["apply", *flags], wait_seconds=LONGEST_WAIT_SECONDS)

    def poll(self, wait_seconds: float = 45.0) -> Answer:
        """Wait up to 50 seconds for the running task, and give its progress or its result."""
        if self._task is None:
            raise ToolError("Nothing was started. Call `start`.")
        return _brief(self._task.result(wait_seconds))

    def cancel(self) -> Answer:
        """Stop the running task. Finished trials are kept."""
        self.close()
        return {"state": "cancelled"}

    def status(self) -> Answer:
        """List the finished trials of the latest run."""
        return _brief(CommandTask(self._folder, ["status"]).result(LONGEST_WAIT_SECONDS))

    def close(self) -> None:
        if self._task and self._task.is_running:
            self._task.stop()

    def _begin(
        self, words: list[str], given: str = "", wait_seconds: float = _FIRST_WAIT_SECONDS
    ) -> Answer:
        with self._lock:
            if self._task and self._task.is_running:
                raise ToolError(f"`{self._task.name}` is still running. Call `poll` or `cancel`.")
            self._task = CommandTask(self._folder, words, given)
        return self.poll(wait_seconds)


def _flags(**values: str) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def _brief(answer: Answer) -> Answer:
    """Shorten an answer, since an agent pays for every word. The report holds the rest."""
    answer = {
        key: value for key, value in answer.items() if key not in _BULKY.get(answer["task"], ())
    }
    if "checks" in answer:
        answer["checks"] = {check["name"]: check["status"] for check in answer["checks"]}
    for holder in filter(None, (answer, answer.get("profile"))):
        holder |= {
            table: holder[table][:_ROWS]
            for table in ("operators", "modules", "lines")
            if table in holder
        }
    if "trials" in answer:
        kept = ("number", "settings", "status", "speedup", "detail")
        answer["trials"] = [{key: trial[key] for key in kept} for trial in answer["trials"]]
    return dict(_rounded(answer))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _rounded(inner) for key, inner in value.items() if inner != "" and key != "format"
        }
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def serve(folder: Path, command: str, trusted: bool, isolation: str) -> None:
    tools = Tools(folder, command, trusted, isolation)
    server = MCPServer("outpace", instructions=skill().split("---\n", 2)[2], log_level="WARNING")
    for tool in (
        tools.start,
        tools.submit,
        tools.profile,
        tools.search,
        tools.apply,
        tools.poll,
        tools.cancel,
        tools.status,
    ):
        server.tool()(tool)

    @server.tool(name="patterns")
    def list_patterns() -> str:
        """Known ways to speed up training code: when each applies, how, and what to check."""
        return "\n".join(
            f"{p.name}. When: {p.when} How: {p.how} Check: {p.check}" for p in patterns.known()[0]
        )

    try:
        server.run()
    finally:
        tools.close()
