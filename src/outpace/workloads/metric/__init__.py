"""Private. Runs that are judged by a score over seeds."""
