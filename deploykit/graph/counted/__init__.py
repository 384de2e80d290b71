"""Tensors whose number of rows depends on the data, as after a threshold."""
