"""Private. Runs inside the job's process.

It needs only Python 3.9+, the standard library and the job's own torch.
"""
