"""Reads a device's heat, battery and power."""
