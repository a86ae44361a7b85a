"""The `outpace` command. Each command imports its stage as it runs, to keep `--help` quick."""

import errno
import functools
import io
import json
import signal
import sys
from typing import Annotated

import typer

from outpace.cli import (
    apply,
    common,
    compare,
    doctor,
    evolve,
    experience,
    init,
    mcp,
    mechanisms,
    optimize,
    patterns,
    profile,
    replay,
    report,
    status,
    submit,
    triage,
)
from outpace.errors import OutpaceError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)
# Whatever follows the job's first word is the job's, even without `--`.
_with_a_job = functools.partial(app.command, context_settings={"allow_interspersed_args": False})
for command in (optimize.optimize, evolve.evolve, init.init, doctor.doctor):
    _with_a_job()(command)
_with_a_job(
    "search", help="Try the settings and rewrites of outpace.yaml's job, and confirm the best."
)(optimize.optimize)
for other in (
    report.report,
    apply.apply,
    compare.compare,
    profile.profile,
    mechanisms.mechanisms,
    mcp.mcp,
    status.status,
):
    _with_a_job()(other)
for plain in (submit.submit, triage.triage, replay.replay):
    app.command()(plain)
app.add_typer(experience.app, name="experience")
app.add_typer(patterns.app, name="patterns")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print("outpace", metadata.version("outpace"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make a PyTorch job faster, and show that it still computes the same thing.

    Start with: outpace optimize -- python train.py
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's names may not fit the locale
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # An ignored signal stays ignored, as under nohup, unless it is SIGINT.
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGINT:
            signal.signal(number, _interrupt)
    try:
        app()
    except OutpaceError as error:
        _fail(error, error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = f"Cannot write {error.filename2 or error.filename or 'a file'}: {error.strerror}."
        step = "Make room in this folder and in TMPDIR, then go on with --resume."
        _fail(OutpaceError(cause, step), 2)
    except SystemExit as stop:
        if stop.code == OutpaceError.exit_code:  # the parser has said why on stderr
            _print_json(OutpaceError("The command line is not valid.", "See `outpace --help`."))
        raise
    except _Interrupted as stop:
        step = "Finished trials are kept: go on with --resume."
        _fail(OutpaceError("Stopped.", step), 128 + stop.args[0])


class _Interrupted(BaseException):
    pass


def _interrupt(number: int, _frame: object) -> None:
    raise _Interrupted(number)


def _fail(error: OutpaceError, exit_code: int) -> None:
    common.say_error(error)
    _print_json(error)
    sys.exit(exit_code)


def _print_json(error: OutpaceError) -> None:
    own_words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in own_words:
        empty: dict[str, object] = {
            "level": None,
            "speed": None,
            "speedup": None,
            "checks": [],
            "changes": [],
        }
        problem = {"cause": error.cause, "next_step": error.next_step}
        answer = {"format": 1, "result": error.result, **empty, "report": None, "error": problem}
        print(json.dumps(answer))
