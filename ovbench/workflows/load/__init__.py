"""Many requests at once, at rising levels of load."""
