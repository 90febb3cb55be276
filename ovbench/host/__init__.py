"""This machine: its hardware, library versions, child processes, and what must not leave it."""
