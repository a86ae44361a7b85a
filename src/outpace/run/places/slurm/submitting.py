"""Submits the agents' job through submitit.

It runs as a separate process, since sbatch exports its caller's whole environment.
"""

import json
import sys

from outpace.run.places.slurm import agent

if __name__ == "__main__":
    import submitit

    folder = sys.argv[1]
    parameters = json.loads(sys.argv[2])
    executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
    executor.update_parameters(use_srun=False, stderr_to_stdout=True, **parameters)
    try:
        executor.submit(agent.run_on_every_node, folder)
    except submitit.core.utils.FailedJobError as error:
        sys.exit(str(error))
