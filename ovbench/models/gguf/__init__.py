"""GGUF files: what they hold, and whether OpenVINO GenAI can run them.

Start at `model.py`, which describes and checks a model. `header.py` parses the start of each of its files.
"""
