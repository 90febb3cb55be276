"""Reading the user's files: text, prompts, pictures, multiple-choice items and plans.

Start at `prompts.py`. It has `json_records.py` or `table_records.py` split a file into records, and
`shapes.py` turn each record into a prompt. `text.py` opens and decodes files for all of them.
"""
