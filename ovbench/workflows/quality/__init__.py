"""Scoring cases: perplexity, distance from a reference, and accuracy."""
