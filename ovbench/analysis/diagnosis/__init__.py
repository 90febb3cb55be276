"""Pure rules from what a model says and does to the Findings that explain bad output."""
