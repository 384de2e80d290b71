"""Finds the kernels that a program or a partitioned graph runs."""
