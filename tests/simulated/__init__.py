"""The real scheduler and analysis, on made-up machines whose true speeds are known."""
