"""Private. Pure functions that turn evidence into a verdict."""
