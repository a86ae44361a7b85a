"""Private. Describes the job's model and optimizers, also when sharded, pipelined or quantised."""
