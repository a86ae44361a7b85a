"""Outpace makes a PyTorch job faster and shows that it still computes the same thing.

The public interface is the `outpace` command, its JSON output, `outpace.yaml` and
`outpace.techniques`. Every other module of this package is private and may change in any release.
"""

__all__: list[str] = []
