"""Which kernels XNNPACK has, and what they cost."""
