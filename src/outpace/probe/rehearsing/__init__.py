"""Shortens a job, so that a rehearsal reaches its epoch ends, its evaluation and its end."""
