"""Private. What the commands beside the five stages do, one file each."""
