"""Private. Records what an update computes, in an audit run."""
