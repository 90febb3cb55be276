"""The checks of a model's files, tokenizer and template that take milliseconds."""
