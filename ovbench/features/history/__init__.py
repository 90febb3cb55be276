"""When it got slower, and what changed."""
