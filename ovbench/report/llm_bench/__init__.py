"""A result in the shapes that scripts around llm_bench read."""
