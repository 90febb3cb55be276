"""The few Hub routes that ovbench uses, served on loopback."""

import hashlib
import json
import re
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

_CHUNK_BYTES = 1 << 16


@dataclass
class Repository:
    files: dict[str, bytes]
    revision: str = "a" * 40
    gated: bool = False
    cut: set[str] = field(default_factory=set)
    """Files whose download breaks off halfway, and cannot be resumed."""
    on_xet: set[str] = field(default_factory=set)


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories: dict[str, Repository] = {}
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.status: int | None = None
        """Answer everything with this."""
        self.xet_files: dict[str, bytes] = {}
        """By hash, once a client has been told of them."""
        self.silent = False
        self.closing = threading.Event()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def add(self, hub_id: str, folder: Path) -> Repository:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.repositories[hub_id] = Repository(files)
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
            # A careless mirror repeats what it was sent.
            said = f"no use for {self.headers['Authorization']} or {self.headers['Proxy-Authorization']}"
            self._reply(self.server.status, headers={"X-Error-Message": said})
        elif path.startswith("/xet/"):
            self._xet(*path.split("/")[-2:])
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
            if name in repository.on_xet:
                self.server.xet_files[headers["ETag"]] = data
                headers |= {
                    "X-Xet-Hash": headers["ETag"],
                    "X-Xet-Refresh-Route": f"{self.server.url}/xet/token",
                }
            self._reply(200, data, headers, sent=len(data) // 2 if name in repository.cut else None)

    def _xet(self, kind: str, key: str) -> None:
        """Each file is one xorb of uncompressed chunks."""
        url = f"{self.server.url}/xet"
        if key == "token":
            access = {"casUrl": url, "accessToken": "t", "exp": 2**32}
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": str(2**32)}
            return self._reply(200, json.dumps(access).encode(), headers)
        data = self.server.xet_files[key]
        chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
        xorb = b"".join(struct.pack("<I", len(chunk) << 8) * 2 + chunk for chunk in chunks)
        if kind == "xorbs":
            return self._reply(200, xorb)
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self._reply(416)
        whole = {"start": 0, "end": len(chunks)}
        ranges = [{"chunks": whole, "bytes": {"start": 0, "end": len(xorb) - 1}}]
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": key, "unpacked_length": len(data), "range": whole}],
            "xorbs": {key: [{"url": f"{url}/xorbs/{key}", "ranges": ranges}]},
        }
        return self._reply(200, json.dumps(reconstruction).encode())

    def _reply(
        self, status: int, body: bytes = b"", headers: dict[str, str] | None = None, sent: int | None = None
    ) -> None:
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
