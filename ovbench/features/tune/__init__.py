"""The fastest settings that keep a model's quality."""
