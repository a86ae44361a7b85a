"""Lines that hold the allocator, the threads or autograd back. The environment's own knobs are settings."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import only
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, optimizer_steps, training_loops
from outpace.patches.source import Source, dotted, number


def _called(source: Source, statement: cst.CSTNode) -> tuple[str, cst.CSTNode | None]:
    """For a line that only calls something: its full name, and its first argument."""
    small = only(statement)
    if isinstance(small, cst.Expr) and isinstance(small.value, cst.Call):
        return source.meaning(small.value.func), next((argument.value for argument in small.value.args), None)
    return "", None


def _keep_cached_memory(source: Source, scene: Scene) -> Edits:
    needless = {"gc.collect", *([] if scene.device == "cpu" else [f"torch.{scene.device}.empty_cache"])}
    for loop in training_loops(source, scene)[-2:]:
        steps_every_time = any(only(s) and optimizer_steps(s) for s in loop.body.body)
        if steps_every_time or loop is training_loops(source, scene)[-1]:
            yield from (source.remove(s) for s in loop.body.body if _called(source, s)[0] in needless)


def _use_all_threads(source: Source, scene: Scene) -> Edits:
    for statement in at(source, scene.sites.lines, cst.SimpleStatementLine) if scene.device == "cpu" else ():
        name, given = _called(source, statement)
        if name == "torch.set_num_threads" and (number(given) or scene.cores) < scene.cores // scene.ranks:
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


KEEP_CACHED_MEMORY = Rewrite(
    "keep_cached_memory", "Stop freeing memory in every update", _keep_cached_memory, lambda scene, share: 0.1
)
ALL_THREADS = Rewrite("all_threads", "Let torch choose its threads", _use_all_threads, lambda scene, share: 0.25)
NO_ANOMALY_DETECTION = Rewrite(
    "no_anomaly_detection", "Turn autograd's anomaly detection off", _stop_anomaly_detection, lambda scene, share: 0.3
)
