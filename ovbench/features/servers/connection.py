"""HTTP to the one server that the user named: no redirect, no retry, and no reply without a bound."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ovbench.features.servers.keys import ANY_SERVER, Credentials, api_key, key_variable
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
_LONGEST_WORDS = 500


class ServerError(OvbenchError):
    def __init__(self, cause: str, fix: str = "", status: int | None = None) -> None:
        super().__init__(cause, fix)
        self.status = status

    @property
    def not_offered(self) -> bool:
        """The server is well, but has no such endpoint or takes no such request."""
        return self.status in (200, 400, 404, 405, 415, 422, 501)


class CutError(ServerError):
    """The connection ended before the reply did."""


def quoted(body: str, credentials: Credentials) -> str:
    words = credentials.hide_in_error(error_words(body[:MAX_ERROR_BYTES]))
    return f'"{excerpt(" ".join(words.split()), _LONGEST_WORDS)}"'


class Connection:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._key = api_key(address)
        self.credentials = Credentials(self._key)
        self.headers = {
            "Content-Type": "application/json",
            # A compressed stream is held back, and its size has no bound.
            "Accept-Encoding": "identity",
            "User-Agent": f"ovbench/{__version__}",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        # A kept connection may be closed by the server just as it is used, and that would need a retry.
        limits = httpx.Limits(max_keepalive_connections=0)
        # Given a transport, httpx reads no proxy from the environment.
        direct = httpx.HTTPTransport(limits=limits) if address.is_loopback else None
        try:
            self._client = httpx.Client(transport=direct, limits=limits, follow_redirects=False)
        except (httpx.InvalidURL, ValueError):
            # Its words quote parts of the address, which may be parts of a password.
            raise InputError(
                "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY holds an address that cannot be used.",
                "Write a proxy as http://USER:PASSWORD@HOST:PORT, and percent-encode any / ? # in its login.",
            ) from None
        self._sent_at = 0.0

    def elapsed_ms(self) -> float:
        """Since the latest request began to leave, which is after connecting."""
        return 1000 * (time.perf_counter() - self._sent_at)

    def ask(
        self,
        path: str,
        answer: type[Answer],
        body: Mapping[str, object] | None = None,
        timeout_s: float | None = MAX_QUESTION_S,
    ) -> Answer:
        """GET, or with a body POST. Give no timeout where a model has to answer: the parent owns that one."""
        content = None if body is None else json.dumps(body).encode()
        reply = self.read(path, MAX_REPLY_BYTES + 1, content, timeout_s)
        if len(reply) > MAX_REPLY_BYTES:
            raise ServerError(f"the server's answer to {path} is over {MAX_REPLY_BYTES >> 20} MiB.")
        if has_too_many_values(text := reply.decode(errors="replace")):
            raise ServerError(f"the server's answer to {path} {TOO_MANY_VALUES}.")
        try:
            return answer.model_validate_json(text)
        except ValidationError:
            cause = f"the server's answer to {path} is not of the protocol: {self._words(reply)}"
            raise ServerError(cause, status=HTTPStatus.OK) from None

    def read(
        self, path: str, most_bytes: int, body: bytes | None = None, timeout_s: float | None = MAX_QUESTION_S
    ) -> bytes:
        with self.exchange(self.address.origin + path, body, timeout_s) as pieces:
            return _at_most(most_bytes, pieces, timeout_s)

    @contextlib.contextmanager
    def exchange(self, url: str, body: bytes | None, timeout_s: float | None) -> Iterator[Iterator[bytes]]:
        """The pieces of a 200 reply, as they come."""
        try:
            with self._client.stream(
                "GET" if body is None else "POST",
                url,
                content=body,
                headers=self.headers,
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
                extensions={"trace": self._trace},
            ) as response:
                if response.status_code != HTTPStatus.OK:
                    words = _at_most(MAX_ERROR_BYTES, response.iter_raw(), MAX_QUESTION_S)
                    raise self.refusal(response.status_code, words)
                yield response.iter_raw()
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self.failure(error) from None

    def refusal(self, status: int, body: bytes) -> ServerError:
        fix = ""
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            sent = key_variable(self.address) if self._key else None
            fix = f"Check the key in {sent}." if sent else f"Put its API key into {ANY_SERVER}."
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            fix = "Nothing is retried, since the wait would be timed. Ask less of it, or raise its limit."
        elif HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            fix = "No redirect is followed. Give the address that it leads to."
        said = f": {self._words(body)}" if body.strip() else "."
        return ServerError(f"the server answered {status}{said}", fix, status)

    def failure(self, error: Exception) -> ServerError:
        reason = self.credentials.hide_in_error(str(error)).rstrip(".") or type(error).__name__
        reason = excerpt(reason, _LONGEST_WORDS)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | ConnectionRefusedError):
            return ServerError(
                f"no connection to {self.address.origin}: {reason}.",
                "Check the address, and that the server is running.",
            )
        if isinstance(error, httpx.TimeoutException | TimeoutError):
            return ServerError(f"{self.address.origin} stalled: {reason}.")
        return CutError(f"the connection to {self.address.origin} was cut: {reason}.")

    def _words(self, body: bytes) -> str:
        return quoted(body[:MAX_ERROR_BYTES].decode(errors="replace"), self.credentials)

    def _trace(self, event: str, _: object) -> None:
        if event.endswith("send_request_headers.started"):
            self._sent_at = time.perf_counter()


def _at_most(size: int, pieces: Iterator[bytes], timeout_s: float | None) -> bytes:
    kept, began = bytearray(), time.monotonic()
    for piece in pieces:
        kept += piece
        if len(kept) >= size:
            break
        # httpx limits only the wait for each piece.
        if timeout_s and time.monotonic() - began > timeout_s:
            raise httpx.ReadTimeout(f"no whole answer within {timeout_s:g} s")
    return bytes(kept[:size])
