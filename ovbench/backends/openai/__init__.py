"""A Backend on an OpenAI-compatible server."""
