"""Reads the user's samples."""
