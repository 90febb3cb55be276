"""Perplexity, distance from a reference, and accuracy."""
