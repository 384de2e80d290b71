"""Finds the channels that pruning has made constant or unused, and removes them exactly."""
