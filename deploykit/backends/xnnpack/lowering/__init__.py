"""Turns a planned graph into a .pte, and steers around ExecuTorch's faults."""
