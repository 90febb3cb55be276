"""The version of ovbench."""

__version__ = "0.3.0"
