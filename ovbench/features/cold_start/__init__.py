"""The wait from starting a process to its first token.

Every run records it, so this feature has no command. `report.py` adds it to the report.
"""
