"""Benchmark LLMs on OpenVINO GenAI."""
