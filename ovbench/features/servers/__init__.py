"""Models behind an OpenAI-compatible server: llama-server, vLLM, OpenVINO Model Server, Ollama and others.

Start at `backend.py`, which times one request at a time. `server.py` knows the server, `requests.py` writes
what is sent, and `stream.py` reads what comes back. `steps.py` works out when each token came, and
`thinking.py` how many were thought. `concurrent.py` sends many requests at once for `ovbench load`, and
`analysis.py` has the findings.
"""
