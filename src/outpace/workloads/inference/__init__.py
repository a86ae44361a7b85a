"""Private. A script that only runs models: embedding, scoring, evaluation or generation."""

from typing import TYPE_CHECKING

from outpace.workloads.kind import Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


def _load() -> type["Workload"]:
    from outpace.workloads.inference.inference import InferenceWork

    return InferenceWork


KIND = Kind("inference", _load)
