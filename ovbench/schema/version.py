"""The version of ovbench."""

__version__ = "0.1.0"
