"""Turns off what slows the allocator, limits the threads, or only looks for mistakes.

The environment variables for such things are settings, and need no rewrite.
"""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import only
from outpace.patches.rewrites.rewrite import (
    Edits,
    Rewrite,
    at,
    helper,
    in_the_script,
    optimizer_steps,
    training_loops,
)
from outpace.patches.source import Source, dotted, number

_CHECK_SECONDS = 1e-4
"""The rough cost of checking one argument in an update, and once more in its rollout."""


def _called(source: Source, statement: cst.CSTNode) -> tuple[str, cst.CSTNode | None]:
    """Return the callee's full name and the first argument, for a line that is only a call."""
    small = only(statement)
    if isinstance(small, cst.Expr) and isinstance(small.value, cst.Call):
        call = small.value
        return source.meaning(call.func), call.args[0].value if call.args else None
    return "", None


def _keep_cached_memory(source: Source, scene: Scene) -> Edits:
    needless = {"gc.collect"}
    if scene.device != "cpu":
        needless.add(f"torch.{scene.device}.empty_cache")
    for loop in training_loops(source, scene)[-2:]:
        steps_every_time = any(only(s) and optimizer_steps(s) for s in loop.body.body)
        if steps_every_time or loop is training_loops(source, scene)[-1]:
            yield from (
                source.remove(s) for s in loop.body.body if _called(source, s)[0] in needless
            )


def _use_all_threads(source: Source, scene: Scene) -> Edits:
    if scene.device != "cpu":
        return
    for statement in at(source, scene.sites.lines, cst.SimpleStatementLine):
        name, given = _called(source, statement)
        if (
            name == "torch.set_num_threads"
            and (number(given) or scene.cores) < scene.cores // scene.ranks
        ):
            yield source.remove(statement)


def _stop_anomaly_detection(source: Source, scene: Scene) -> Edits:
    if scene.sites.anomaly_detection is False:
        return
    for statement in source.all(cst.SimpleStatementLine):
        name, given = _called(source, statement)
        guard = source.around(statement, cst.If)
        always = guard is None or "__main__" in source.code(guard.test)
        if name == "torch.autograd.set_detect_anomaly" and dotted(given) == "True" and always:
            yield source.remove(statement)


def _stop_argument_checks(source: Source, scene: Scene) -> Edits:
    if scene.argument_checks and (user := in_the_script(source, scene)):
        name, imports = source.spell("torch.distributions.Distribution")
        yield from (*imports, helper(source, user, f"{name}.set_default_validate_args(False)"))


def _share_of_argument_checks(scene: Scene, share: float) -> float:
    # On an accelerator each check also waits for the device.
    waiting = 0.0 if scene.device == "cpu" else 0.2 * scene.idle_share
    return waiting + scene.argument_checks * _CHECK_SECONDS / scene.update_seconds


KEEP_CACHED_MEMORY = Rewrite(
    "keep_cached_memory",
    "Stop freeing memory in every update",
    _keep_cached_memory,
    lambda scene, share: 0.1,
)
ALL_THREADS = Rewrite(
    "all_threads", "Let torch choose its threads", _use_all_threads, lambda scene, share: 0.25
)
NO_ANOMALY_DETECTION = Rewrite(
    "no_anomaly_detection",
    "Turn autograd's anomaly detection off",
    _stop_anomaly_detection,
    lambda scene, share: 0.3,
)
NO_ARGUMENT_CHECKS = Rewrite(
    "no_argument_checks",
    "Stop checking the arguments of `torch.distributions`",
    _stop_argument_checks,
    _share_of_argument_checks,
)
