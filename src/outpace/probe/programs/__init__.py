"""Private. Outpace's programs for functions, servers and scored runs, run in the job's Python."""
