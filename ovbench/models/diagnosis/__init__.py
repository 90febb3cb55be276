"""Look inside an IR's weights, and edit its files."""
