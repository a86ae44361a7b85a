"""Private. Runs inside the user's process, on Python 3.9+ with only the standard library and their torch."""
