"""Private. The authors of code patches, and the checks on a patch before and after it runs."""
