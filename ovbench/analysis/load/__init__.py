"""Pure functions from load tests to their rows and findings."""
