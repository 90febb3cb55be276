"""Plots. Each module draws one kind from rows."""
