"""`ovbench chat`: talk to a model, and see its speed after each answer.

`loop.py` reads what the user types and shows the answers. `run.py` holds the conversation with the model, and
stores it as an ordinary result.
"""
