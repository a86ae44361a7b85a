"""Private. The five stages of `optimize`. Start reading at `optimize.py`."""
