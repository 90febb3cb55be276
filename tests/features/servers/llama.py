"""A real llama-server on loopback."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests.commands import program, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def llama_server(gguf: Path, *options: object) -> Iterator[str]:
    """Yields its address. Later options win over the ones here."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program("llama-server"), "-m", gguf, "--host", "127.0.0.1", "--port", port]
    command += ["-t", 1, "-c", 1024, "--poll", 0, "--no-warmup", *options]
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False) as client:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

        def is_ready():
            if process.poll() is not None:
                log.seek(0)
                raise AssertionError(log.read().decode(errors="replace")[-2000:])
            with contextlib.suppress(httpx.TransportError):
                return client.get(f"{url}/health").is_success

        try:
            wait_until(is_ready)
            yield url
        finally:
            process.kill()
            process.wait()
