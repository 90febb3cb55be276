"""The wait from starting a process to its first token."""
