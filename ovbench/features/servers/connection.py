"""HTTP to the one server that the user named: no redirect, no retry, and no reply without a bound."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ovbench.features.servers.keys import SHARED_KEY_VARIABLE, Credentials, api_key, key_variable
from ovbench.features.servers.wire import error_words
from ovbench.schema.address import Address
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.input_limits import (
    MAX_ERROR_BYTES,
    MAX_QUESTION_S,
    MAX_REPLY_BYTES,
    TOO_MANY_VALUES,
    has_too_many_values,
)
from ovbench.schema.text import excerpt
from ovbench.schema.version import __version__

Answer = TypeVar("Answer", bound=BaseModel)
_CONNECT_TIMEOUT_S = 10.0
_LONGEST_QUOTE = 500


class ServerError(OvbenchError):
    """A request failed. `status` is the HTTP status, or None if the failure has none."""

    def __init__(self, cause: str, fix: str = "", status: int | None = None) -> None:
        super().__init__(cause, fix)
        self.status = status

    @property
    def not_offered(self) -> bool:
        """Whether the server is well, but has no such endpoint or takes no such request.

        An error with the status 200 stands for an answer that is not of the protocol.
        """
        return self.status in (200, 400, 404, 405, 415, 422, 501)


class CutError(ServerError):
    """The connection ended before the reply did."""


def quoted_error(body: str, credentials: Credentials) -> str:
    """Quote the message in a server's error on one short line, with any secret hidden."""
    message = credentials.hide_in_error(error_words(body[:MAX_ERROR_BYTES]))
    one_line = " ".join(message.split())
    return f'"{excerpt(one_line, _LONGEST_QUOTE)}"'


class Connection:
    """The client for one server. Each request opens a connection of its own."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._key = api_key(address)
        self.credentials = Credentials(self._key)
        self.headers = {
            "Content-Type": "application/json",
            # Compression would buffer the stream, and a small reply could unpack to any size.
            "Accept-Encoding": "identity",
            "User-Agent": f"ovbench/{__version__}",
        }
        if self._key:
            self.headers["Authorization"] = f"Bearer {self._key}"
        # A kept connection may be closed by the server just as it is used, and that would need a retry.
        limits = httpx.Limits(max_keepalive_connections=0)
        # Given a transport, httpx reads no proxy from the environment.
        direct = httpx.HTTPTransport(limits=limits) if address.is_loopback else None
        try:
            self._client = httpx.Client(transport=direct, limits=limits, follow_redirects=False)
        except (httpx.InvalidURL, ValueError):
            # httpx's message quotes parts of the address, which may be parts of a password.
            raise InputError(
                "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY holds an address that cannot be used.",
                "Write a proxy as http://USER:PASSWORD@HOST:PORT, and percent-encode any / ? # in its login.",
            ) from None
        self._sent_at = 0.0

    def elapsed_ms(self) -> float:
        """Return the time since the latest request began to leave, which is after connecting."""
        return 1000 * (time.perf_counter() - self._sent_at)

    def ask(
        self,
        path: str,
        answer_type: type[Answer],
        body: Mapping[str, object] | None = None,
        timeout_s: float | None = MAX_QUESTION_S,
    ) -> Answer:
        """GET a path, or POST `body` to it, and parse the JSON that comes back.

        Give no timeout where a model has to answer, since the parent process owns that deadline.
        """
        content = None if body is None else json.dumps(body).encode()
        reply = self.read(path, MAX_REPLY_BYTES + 1, content, timeout_s)
        if len(reply) > MAX_REPLY_BYTES:
            raise ServerError(f"the server's answer to {path} is over {MAX_REPLY_BYTES >> 20} MiB.")
        text = reply.decode(errors="replace")
        if has_too_many_values(text):
            raise ServerError(f"the server's answer to {path} {TOO_MANY_VALUES}.")
        try:
            return answer_type.model_validate_json(text)
        except ValidationError:
            cause = f"the server's answer to {path} is not of the protocol: {self._quote(reply)}"
            raise ServerError(cause, status=HTTPStatus.OK) from None

    def read(
        self, path: str, most_bytes: int, body: bytes | None = None, timeout_s: float | None = MAX_QUESTION_S
    ) -> bytes:
        """GET a path, or POST `body` to it, and return no more than `most_bytes` of the reply."""
        with self.exchange(self.address.origin + path, body, timeout_s) as pieces:
            return _read_at_most(most_bytes, pieces, timeout_s)

    @contextlib.contextmanager
    def exchange(self, url: str, body: bytes | None, timeout_s: float | None) -> Iterator[Iterator[bytes]]:
        """Send a request, and give its reply's bytes as they come. Any status but 200 raises ServerError."""
        method = "GET" if body is None else "POST"
        try:
            with self._client.stream(
                method,
                url,
                content=body,
                headers=self.headers,
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
                extensions={"trace": self._on_trace_event},
            ) as response:
                if response.status_code != HTTPStatus.OK:
                    error_body = _read_at_most(MAX_ERROR_BYTES, response.iter_raw(), MAX_QUESTION_S)
                    raise self.refusal(response.status_code, error_body)
                yield response.iter_raw()
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self.failure(error) from None

    def refusal(self, status: int, body: bytes) -> ServerError:
        """Make the error for a reply whose status is not 200."""
        fix = ""
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if self._key:
                fix = f"Check the key in {key_variable(self.address)}."
            else:
                fix = f"Put its API key into {SHARED_KEY_VARIABLE}."
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            fix = "Nothing is retried, since the wait would be timed. Ask less of it, or raise its limit."
        elif HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            fix = "No redirect is followed. Give the address that it leads to."
        if not body.strip():
            return ServerError(f"the server answered {status}.", fix, status)
        return ServerError(f"the server answered {status}: {self._quote(body)}", fix, status)

    def failure(self, error: Exception) -> ServerError:
        """Make the error for a request that could not connect, stalled, or lost its connection."""
        reason = self.credentials.hide_in_error(str(error)).rstrip(".") or type(error).__name__
        reason = excerpt(reason, _LONGEST_QUOTE)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | ConnectionRefusedError):
            return ServerError(
                f"no connection to {self.address.origin}: {reason}.",
                "Check the address, and that the server is running.",
            )
        if isinstance(error, httpx.TimeoutException | TimeoutError):
            return ServerError(f"{self.address.origin} stalled: {reason}.")
        return CutError(f"the connection to {self.address.origin} was cut: {reason}.")

    def _quote(self, body: bytes) -> str:
        return quoted_error(body[:MAX_ERROR_BYTES].decode(errors="replace"), self.credentials)

    def _on_trace_event(self, event: str, _: object) -> None:
        """Note when a request begins to leave. httpx calls this at each stage of a request."""
        if event.endswith("send_request_headers.started"):
            self._sent_at = time.perf_counter()


def _read_at_most(size: int, pieces: Iterator[bytes], timeout_s: float | None) -> bytes:
    """Join a reply's pieces up to `size` bytes, within a time limit for the whole."""
    kept = bytearray()
    began = time.monotonic()
    for piece in pieces:
        kept += piece
        if len(kept) >= size:
            break
        # httpx limits only the wait for each piece.
        if timeout_s and time.monotonic() - began > timeout_s:
            raise httpx.ReadTimeout(f"no whole answer within {timeout_s:g} s")
    return bytes(kept[:size])
