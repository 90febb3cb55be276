"""Pure functions from stored trials to figures and findings."""
