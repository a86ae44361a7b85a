"""The kinds of work."""

from outpace.job.kinds import Kind
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Options
from outpace.workloads.context import Context
from outpace.workloads.function.function import FunctionWork
from outpace.workloads.metric.metric import MetricWork
from outpace.workloads.seam import Workload
from outpace.workloads.serving.serving import Serving
from outpace.workloads.training.training import Training

_KINDS: dict[Kind, type[Workload]] = {
    "training": Training,
    "serving": Serving,
    "function": FunctionWork,
    "metric": MetricWork,
}


def workload_for(context: Context, job: Job, baseline: Variant, options: Options) -> Workload:
    return _KINDS[job.kind](context, job, baseline, options)
