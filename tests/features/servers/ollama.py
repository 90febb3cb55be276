"""A real Ollama on loopback, with a home of its own."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx
import psutil

from tests.commands import program, wait_until
from tests.features.servers.llama import free_port
from tests.features.servers.scripted import serving


@contextlib.contextmanager
def ollama(home: Path, modelfiles: Mapping[str, str]) -> Iterator[str]:
    """Yields its address. Whatever it would send outside goes to a proxy of ours, and fails the test."""
    executable, url = program("ollama"), f"http://127.0.0.1:{free_port()}"
    with serving() as proxy, (home / "log").open("wb") as log, httpx.Client(trust_env=False) as client:
        environment = {
            "PATH": os.environ["PATH"],
            **dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR"), str(home)),
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), proxy.url),
            "OLLAMA_HOST": url,
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "512",
        }
        server = psutil.Popen([executable, "serve"], env=environment, stdout=log, stderr=log)

        def is_ready():
            assert server.poll() is None, (home / "log").read_text(errors="replace")[-2000:]
            with contextlib.suppress(httpx.TransportError):
                return client.get(url, timeout=60).is_success

        try:
            wait_until(is_ready)
            for name, text in modelfiles.items():
                (home / "Modelfile").write_text(text, encoding="utf-8")
                command = [executable, "create", name]
                subprocess.run(command, cwd=home, env=environment, stdout=log, stderr=log, check=True)
            yield url
        finally:
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            server.wait()
    assert not proxy.requests
