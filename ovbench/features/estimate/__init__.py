"""`ovbench estimate`: say whether a model will fit, and how fast it will be, from its config and tokenizer.

The memory comes from the code that checks a run beforehand. The speed is measured on two probes, which are
copies of the model with few layers and random weights, and is extended in a line to the true depth.

Start at `run.py`. `fit.py` has the memory, `layers.py` cuts a config, `probes.py` chooses the depths,
`timing.py` runs the probes, and `analysis.py` extends their figures.
"""
