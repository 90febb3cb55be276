"""The form in which Whisper takes a sound."""

SAMPLES_PER_S = 16_000
"""The sample rate. Any other gives wrong text, with no error."""
WINDOW_S = 30
"""The length of recording that Whisper reads at a time."""
