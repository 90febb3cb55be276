"""The checks of a model's files, tokenizer and chat template that take milliseconds and load no weights.

Start with `quick.py`, which gathers the `PromptFacts` of `facts.py` and runs the rules of `templates.py`,
`tokens.py` and `files.py` on them. `ovbench run` does that before it measures, and `ovbench doctor` builds
on the same rules.
"""
