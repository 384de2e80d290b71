"""Chooses a number format for each of XNNPACK's kernels."""
