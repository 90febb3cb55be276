"""GGUF files: what they hold, and whether OpenVINO GenAI can run them."""
