"""Why a model's output is wrong, and what cures it."""
