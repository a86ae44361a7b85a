"""Private. Where a launch runs: this machine, some of its GPUs, or a cluster's nodes."""
