"""Search for the fastest good settings, and confirm them against the defaults."""
