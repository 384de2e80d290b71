"""The commands, by what they work on. Each parses, calls and prints."""
