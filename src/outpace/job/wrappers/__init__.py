"""Private. Follows a command through its wrappers to the job, without running any of them."""
