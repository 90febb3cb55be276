"""Whether one case is faster than another, and a gate for CI."""
