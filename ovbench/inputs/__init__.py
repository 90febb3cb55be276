"""Users' files: text, prompts and plans."""
