"""Why is the output wrong: gather facts, run experiments, repair a copy."""
