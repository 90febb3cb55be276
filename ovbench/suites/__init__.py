"""Prompt files: the built-in suites and the user's own."""
