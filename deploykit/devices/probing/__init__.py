"""Finds out what hardware a device has."""
