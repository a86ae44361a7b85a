"""Private. The research loop. Start reading at `loop.py`.

A director hands directions to lanes, and their wins are merged.
"""
