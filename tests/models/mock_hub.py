"""The few Hub routes that ovbench uses, served on loopback."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


@dataclass
class Repository:
    files: dict[str, bytes]
    revision: str = "a" * 40
    gated: bool = False
    cut: set[str] = field(default_factory=set)
    """Files whose download breaks off halfway, and cannot be resumed."""


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories: dict[str, Repository] = {}
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.status: int | None = None
        """Answer everything with this."""
        self.silent = False
        self.closing = threading.Event()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def add(self, hub_id: str, folder: Path) -> Repository:
        self.repositories[hub_id] = Repository({path.name: path.read_bytes() for path in folder.iterdir()})
        return self.repositories[hub_id]


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        repository = self.server.repositories.get(route[1]) if route else None
        if self.server.silent:
            self.server.closing.wait()
        elif self.server.status:
            self._reply(self.server.status)
        elif route is None or repository is None:
            self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif route[2] is None:
            files = [{"rfilename": name, "size": len(data)} for name, data in repository.files.items()]
            info = {"id": route[1], "sha": repository.revision, "siblings": files}
            self._reply(200, json.dumps(info).encode())
        else:
            self._file(repository, route[2])

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        """Keep stderr for the product."""

    def _file(self, repository: Repository, name: str) -> None:
        data = repository.files[name]
        if repository.gated:
            self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif name in repository.cut and "Range" in self.headers:
            self._reply(502)
        else:
            if self.command == "GET":
                self.server.downloads.append(name)
            headers = {"X-Repo-Commit": repository.revision, "ETag": hashlib.sha256(data).hexdigest()}
            self._reply(200, data, headers, sent=len(data) // 2 if name in repository.cut else None)

    def _reply(
        self, status: int, body: bytes = b"", headers: dict[str, str] | None = None, sent: int | None = None
    ) -> None:
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
