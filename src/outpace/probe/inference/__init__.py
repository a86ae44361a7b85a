"""Private. Watches a script that only runs models."""
