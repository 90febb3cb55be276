"""The version of ovbench."""

__version__ = "0.2.0"
