"""One sweep on several machines."""
