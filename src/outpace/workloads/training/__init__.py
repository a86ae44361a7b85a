"""Private. Training jobs: their audits, timed pairs and judge."""

from typing import TYPE_CHECKING

from outpace.workloads.kind import Kind

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


def _load() -> type["Workload"]:
    from outpace.workloads.training.training import Training

    return Training


KIND = Kind("training", _load)
