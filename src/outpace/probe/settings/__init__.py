"""Private. Finds the job's options, and checks that a change reached it."""
