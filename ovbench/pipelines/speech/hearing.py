"""The form in which Whisper takes a sound."""

SAMPLES_PER_S = 16_000
"""Any other rate gives wrong text, with no error."""
WINDOW_S = 30
"""Whisper hears so much of a recording at a time."""
