"""Private. Who writes code patches, and what a patch must pass before and after it runs."""
