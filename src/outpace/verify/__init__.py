"""Private. Evidence in, verdict out. Pure."""
