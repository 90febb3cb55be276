"""Everything that generates text, behind the Backend protocol."""
