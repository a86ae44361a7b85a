"""Private. Judges a script that only runs models."""
