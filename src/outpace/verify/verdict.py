"""Checks, and the verdict that they add up to."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, get_args

from pydantic import BaseModel

Level = Literal["bitwise", "rounding", "precision", "quality"]
Status = Literal["pass", "fail", "unchecked", "not_applicable"]
Result = Literal["same", "different", "unproven", "failed"]
LEVELS: tuple[Level, ...] = get_args(Level)


def within(level: Level, allowed: Level) -> bool:
    """Return whether `level` is at least as strict as `allowed`."""
    return LEVELS.index(level) <= LEVELS.index(allowed)


class CheckResult(NamedTuple):
    status: Status
    detail: str
    update: int | None = None
    required: bool = True


class Check(BaseModel):
    name: str
    layer: str
    status: Status
    detail: str
    update: int | None = None
    """The first update that fails."""
    required: bool = True
    """False for a check that could not run, where the change does not touch what it covers."""
    waived: bool = False

    @property
    def blocks(self) -> bool:
        return self.status == "fail" or (
            self.status == "unchecked" and self.required and not self.waived
        )


class Verdict(BaseModel):
    result: Result
    level: Level | None
    checks: list[Check]

    @property
    def reason(self) -> str:
        """The earliest check that blocks, in words. Later failures are mostly its effects."""
        blocking = sorted(
            (c for c in self.checks if c.blocks), key=lambda c: (c.status != "fail", c.update or 0)
        )
        return f"{blocking[0].name}: {blocking[0].detail}" if blocking else ""


def decided(
    failure: str | None,
    ran: str,
    findings: Mapping[str, Mapping[str, CheckResult]],
    level: Level,
    waived: Collection[str],
) -> Verdict:
    """Return the verdict of these findings, which are given by layer and name.

    If the candidate failed to run, the findings mean nothing and are left out. Otherwise `ran` is
    the detail of the check `completes`.
    """
    completes = (
        CheckResult("fail", f"the candidate {failure}") if failure else CheckResult("pass", ran)
    )
    checks = [Check(name="completes", layer="execution", **completes._asdict())]
    if not failure:
        for layer, named in findings.items():
            checks += [
                Check(name=name, layer=layer, **finding._asdict())
                for name, finding in named.items()
            ]
    return decide(checks, level, waived)


def decide(checks: list[Check], level: Level, waived: Collection[str]) -> Verdict:
    """Return the verdict that the checks add up to.

    A waiver excuses a check that could not run, never one that failed.
    """
    checks = [
        c.model_copy(update={"waived": c.status == "unchecked" and c.name in waived})
        for c in checks
    ]
    failed = {check.name for check in checks if check.status == "fail"}
    if "completes" in failed:
        return Verdict(result="failed", level=None, checks=checks)
    if failed:
        met = level if failed == {"precision"} else None
        return Verdict(
            result="failed" if failed <= {"memory", "limits"} else "different",
            level=met,
            checks=checks,
        )
    if any(check.blocks for check in checks):
        return Verdict(result="unproven", level=None, checks=checks)
    return Verdict(result="same", level=level, checks=checks)
