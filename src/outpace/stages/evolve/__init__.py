"""Private. The research loop: a director hands directions to lanes, and their wins are merged. Start at `loop.py`."""
