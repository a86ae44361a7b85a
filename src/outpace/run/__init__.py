"""Private. Starts a job in an isolated workspace, talks to its probe, and ends it."""
