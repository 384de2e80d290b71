"""Judges whether a program is accurate enough, and on what evidence."""
