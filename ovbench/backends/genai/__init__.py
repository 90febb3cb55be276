"""OpenVINO GenAI's LLMPipeline. Only the worker imports this package."""
