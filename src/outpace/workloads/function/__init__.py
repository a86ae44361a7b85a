"""Private. A kernel or module against its reference."""
