"""The MCP server. Each tool runs a command of the command line, so an agent meets the very same judge."""

import threading
from pathlib import Path
from typing import Any, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from outpace.agents import skill
from outpace.agents.tasks import LONGEST_WAIT_SECONDS, Task
from outpace.patches import patterns

Answer = dict[str, Any]
_FIRST_WAIT_SECONDS = 2.0
_ROWS = 6
_BULKY = {
    "doctor": ("machine", "peak_flops", "peak_source", "interleaved", "pair_seconds", "phase_shares"),
    "search": ("measurement", "machine", "findings", "sources", "profile", "restrictions", "files", "patches", "notes"),
    "submit": ("patch",),
}


class Tools:
    """The arguments come from the user's own command line, and an agent cannot change them."""

    def __init__(self, folder: Path, command: str, trusted: bool, isolation: str) -> None:
        self._folder, self._command = folder, command
        self._trust, self._isolation = ["--trust-patches"] * trusted, [f"--isolation={isolation}"]
        self._task: Task | None = None
        self._lock = threading.Lock()

    def start(
        self,
        command: str = "",
        allow: Literal["bitwise", "rounding", "precision"] = "rounding",
        memory_cap: str = "",
        instruction: str = "",
    ) -> Answer:
        """Begin a run: measure and profile the training command, as typed in a shell (default: outpace.yaml's).

        Gives ranked findings, the `editable` files, and the `choices`: settings and built-in rewrites. `instruction`
        holds the user's limits in plain words. From here to `apply`, do not edit the job's files.
        """
        command = self._command or command
        flags = _flags(allow=allow, memory_cap=memory_cap, instruction=instruction)
        return self._begin(["doctor", *self._isolation, *flags, *(["--", command] if command else [])])

    def submit(
        self,
        patch: str = "",
        title: str = "",
        why: str = "",
        settings: dict[str, bool | int | float | str] | None = None,
        alone: bool = False,
    ) -> Answer:
        """Try a patch, some of the `choices`, or both, on top of the best trial so far (`alone`: on the baseline).

        `patch` is a unified diff of the job's files as they are on disk; its line numbers need not be right. Give one
        idea a patch. Gives the verdict with a rough speedup, or the error, or the first module that departs.
        """
        flags = _flags(patch="-" * bool(patch), title=title, why=why) + ["--alone"] * alone
        flags += [f"--set={name}={value}" for name, value in (settings or {}).items()]
        return self._begin(["submit", *self._isolation, *self._trust, *flags], patch)

    def profile(self, patch: str = "", module: str = "") -> Answer:
        """Profile the job with a patch, or time one `module` (by name or class) on its real shapes, before and after.

        This spends no trial and gives no verdict.
        """
        flags = _flags(patch="-" * bool(patch), module=module)
        return self._begin(["profile", *self._isolation, *self._trust, *flags], patch)

    def search(self, trials: int = 6, time: str = "30m") -> Answer:
        """Let Outpace try up to `trials` more combinations of settings and patches, then confirm the best.

        Only this gives a speedup to report. With 0 trials it just confirms.
        """
        total = len(self.status().get("trials", [])) + max(trials, 0)
        return self._begin(
            ["search", "--resume", *self._isolation, *self._trust, f"--trials={total}", f"--time={time}"]
        )

    def apply(self, branch: str = "", undo: bool = False) -> Answer:
        """Write the confirmed patch into the user's files or a new git branch, or take it back. Ask the user first."""
        if not undo and not self.status().get("finished"):
            raise ToolError("The latest run has no confirmed result. Call `search` first.")
        return self._begin(["apply", *_flags(branch=branch), *["--undo"] * undo], wait_seconds=LONGEST_WAIT_SECONDS)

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
        """The finished trials of the latest run."""
        return _brief(Task(self._folder, ["status"]).result(LONGEST_WAIT_SECONDS))

    def close(self) -> None:
        if self._task and self._task.is_running:
            self._task.stop()

    def _begin(self, words: list[str], given: str = "", wait_seconds: float = _FIRST_WAIT_SECONDS) -> Answer:
        with self._lock:
            if self._task and self._task.is_running:
                raise ToolError(f"`{self._task.name}` is still running. Call `poll` or `cancel`.")
            self._task = Task(self._folder, words, given)
        return self.poll(wait_seconds)


def _flags(**values: str) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def _brief(answer: Answer) -> Answer:
    """An agent pays for every word. The report holds the rest."""
    answer = {key: value for key, value in answer.items() if key not in _BULKY.get(answer["task"], ())}
    if "checks" in answer:
        answer["checks"] = {check["name"]: check["status"] for check in answer["checks"]}
    for holder in filter(None, (answer, answer.get("profile"))):
        holder |= {table: holder[table][:_ROWS] for table in ("operators", "modules", "lines") if table in holder}
    if "trials" in answer:
        kept = ("number", "settings", "status", "speedup", "detail")
        answer["trials"] = [{key: trial[key] for key in kept} for trial in answer["trials"]]
    return dict(_rounded(answer))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items() if inner != "" and key != "format"}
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
        return "\n".join(f"{p.name}. When: {p.when} How: {p.how} Check: {p.check}" for p in patterns.known()[0])

    try:
        server.run()
    finally:
        tools.close()
