"""Training-efficiency methods in plain PyTorch, one module each, for a job to import.

Outpace itself imports none of them.
"""
