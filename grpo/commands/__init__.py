"""The commands that need no weights."""
