"""Writes the ops for which ExecuTorch has no kernel in terms of ops that have one."""
