"""Frozen types, the Backend protocol and errors: the vocabulary of every other package."""
