"""Send many streamed requests to one server at once, for a load test.

A `Flight` is a request under way, which is filled in as its reply comes. All of them share one event loop,
which runs only inside `advance`. It uses aiohttp, since httpx takes four times the CPU for each chunk. As in
`ovbench run`, each request has a connection of its own and none is retried. A level is one
amount of load, such as 4 users.
"""

import asyncio
import contextlib
import re
import sys
import time
import urllib.request
from http import HTTPStatus
from types import SimpleNamespace

import aiohttp
import httpx

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.pieces import Piece
from ovbench.features.servers.processes import cpu_s, cpu_s_since, server_processes
from ovbench.features.servers.requests import FORCING, ServerRequest, forcing, new_salt
from ovbench.features.servers.server import Server
from ovbench.features.servers.stream import Reply
from ovbench.features.servers.thinking import may_have_special_marks, with_special_marks
from ovbench.pipelines.text.protocols import Flight, Gauges
from ovbench.schema.address import Address
from ovbench.schema.description import Description
from ovbench.schema.input_limits import MAX_ERROR_BYTES, MAX_SEQUENCES
from ovbench.schema.load import RequestOutcome
from ovbench.schema.trial import Generation

_OVERLOAD_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_PULSE_S = 0.02
# Even an idle event loop wakes this late, so this much does not count as lag.
_TIMER_ERROR_S = 0.016 if sys.platform == "win32" else 0.001
_METRICS_INTERVAL_S = 1.0
_METRICS_BYTES = 2**22
_VLLM_CACHE_USE = re.compile(
    rb"^vllm:(?:kv|gpu)_cache_usage_perc(?:\{.*\})? (\d+(?:\.\d+)?(?:e-\d+)?)", re.MULTILINE
)


class ServerSubmitter:
    """Sends the load generator's requests. After each level of load, `settle` gives what it observed."""

    # The time between the starts of a closed loop's users, so that they do not queue in this client.
    # Ending one request and sending the next take us about 2 ms, and the other streams go on meanwhile.
    spacing_s = 0.005

    def __init__(self, server: Server, *, prefix_cache: bool) -> None:
        _allow_open_files(2 * MAX_SEQUENCES)
        self._server = server
        self._salt = new_salt() if prefix_cache else None
        self._loop = asyncio.new_event_loop()
        self._session = self._loop.run_until_complete(_new_session(server.connection.address))
        self._streams: dict[Flight, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._ended: list[Flight] = []
        self._undivided: dict[Flight, tuple[Generation, list[Piece]]] = {}
        """The replies whose ids may show a thought. To ask the server at once would add to its load."""
        self._gauges = Gauges("client")
        self._processes = server_processes(server.connection.address)
        self._server_cpu_at_start_s: float | None = None

    def describe(self) -> Description:
        return self._server.description.model_copy(update={"prefix_cache": self._salt is not None})

    def submit(self, flight: Flight) -> None:
        """Queue a flight for the next `advance`. The first of a level also starts the background watchers."""
        if not self._watchers:
            self._server_cpu_at_start_s = cpu_s(self._processes)
            self._watchers.append(self._loop.create_task(self._watch_own_lag()))
            if self._server.kind == "vllm":
                self._watchers.append(self._loop.create_task(self._watch_kv_cache()))
        self._streams[flight] = self._loop.create_task(self._send(flight))

    def advance(self, wait_s: float) -> list[Flight]:
        """Run the event loop until flights end or `wait_s` has passed, and return those that ended."""
        alarm = self._loop.call_later(wait_s, self._loop.stop)
        self._loop.run_forever()
        alarm.cancel()
        ended = self._ended
        self._ended = []
        for flight in ended:
            # An error of our own is raised here, and is not counted against the server.
            self._streams.pop(flight).result()
        return ended

    def cancel(self, flight: Flight) -> None:
        self._streams.pop(flight).cancel()

    def settle(self, flights: list[Flight]) -> Gauges:
        """End a level: stop the watchers, return their readings, and start afresh for the next."""
        kind = self._server.kind
        forcings = {forcing(kind, flight.workload) for flight in flights}
        # If any request's length could not be forced, that holds for the level.
        self._gauges.forcing = "none" if "none" in forcings else FORCING[kind]
        self._gauges.server_cpu_s = cpu_s_since(self._processes, self._server_cpu_at_start_s)
        for watcher in self._watchers:
            watcher.cancel()
        # Cancelled streams have yet to hang up, or the server would go on working for them.
        if pending := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(pending))
        for flight, (generation, pieces) in self._undivided.items():
            _copy_thought(flight, with_special_marks(generation, pieces, flight.prompt_end_ids, self._server))
        self._undivided = {}
        gauges = self._gauges
        self._gauges = Gauges("client")
        self._watchers = []
        return gauges

    def close(self) -> None:
        """Close the session and the event loop. A worker need not call this, since it just ends."""
        self._loop.run_until_complete(self._session.close())
        self._loop.close()

    async def _send(self, flight: Flight) -> None:
        """Carry a flight through to its end, good or bad, and then make `advance` return."""
        try:
            request = self._server.request(flight.workload, flight.prepared, self._salt)
            await self._stream(request, flight)
        except ServerError as error:
            outcome: RequestOutcome = "dropped" if error.status in _OVERLOAD_STATUSES else "failed"
            flight.end(time.perf_counter(), outcome, error.cause)
        finally:
            # A cancelled flight is no longer among the streams.
            if flight in self._streams:
                self._ended.append(flight)
                self._loop.stop()

    async def _stream(self, request: ServerRequest, flight: Flight) -> None:
        """Send a request, read its reply into the flight, and raise ServerError if that fails."""
        connection = self._server.connection
        reply = Reply(request, connection.credentials)
        begun_s = time.perf_counter()

        def on_sending() -> None:
            if flight.sent_s is None:
                flight.sent_s = time.perf_counter()
                flight.connect_ms = round(1000 * (flight.sent_s - begun_s), 3)

        def now_ms() -> float:
            return 1000 * (time.perf_counter() - (flight.sent_s or begun_s))

        try:
            async with self._session.post(
                request.url,
                data=request.body,
                headers=connection.headers,
                allow_redirects=False,
                trace_request_ctx={"sending": on_sending},
            ) as response:
                if response.status != HTTPStatus.OK:
                    error_body = await _read_at_most(MAX_ERROR_BYTES, response)
                    raise connection.refusal(response.status, error_body)
                while not reply.done:
                    data = await response.content.readany()
                    if not data:
                        break
                    reply.feed(data, now_ms())
                generation = reply.generation(now_ms())
                _complete_flight(flight, flight.sent_s or begun_s, generation)
                if may_have_special_marks(generation, reply.pieces):
                    self._undivided[flight] = (generation, reply.pieces)
        except aiohttp.ClientConnectorError as error:
            raise connection.failure(ConnectionRefusedError(str(error.os_error))) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            reply.raise_trailing_error(now_ms())
            raise connection.failure(error) from None

    async def _watch_own_lag(self) -> None:
        """Record how late a regular timer fires, since whatever delays it also delays a token's timestamp.

        A long stall gives a sample for each pulse that it swallowed.
        """
        while True:
            due_s = time.perf_counter() + _PULSE_S
            await asyncio.sleep(_PULSE_S)
            lag_s = max(0.0, time.perf_counter() - due_s - _TIMER_ERROR_S)
            if self._streams:
                missed_pulses = int(lag_s / _PULSE_S)
                for pulse in range(1 + missed_pulses):
                    self._gauges.client_lags_s.append(lag_s - pulse * _PULSE_S)

    async def _watch_kv_cache(self) -> None:
        """Poll vLLM's metrics for the share of its KV cache in use. No other server reports that.

        If the server does not answer, the figure stays unknown.
        """
        connection = self._server.connection
        url = connection.address.origin + self._server.root + "/metrics"
        with contextlib.suppress(aiohttp.ClientError, OSError):
            while True:
                await asyncio.sleep(_METRICS_INTERVAL_S)
                async with self._session.get(
                    url, headers=connection.headers, allow_redirects=False
                ) as response:
                    metrics = await _read_at_most(_METRICS_BYTES, response)
                shares = [float(share) for share in _VLLM_CACHE_USE.findall(metrics)]
                if not shares:
                    return
                self._gauges.kv_cache_use.append((time.perf_counter(), max(shares)))


def _complete_flight(flight: Flight, sent_s: float, generation: Generation) -> None:
    """Copy a reply into its flight, and end the flight. The generation's times count from `sent_s`."""
    (output,) = generation.outputs
    exchange = generation.exchange
    assert exchange
    flight.step_times_s = [sent_s + time_ms / 1000 for time_ms in generation.step_times_ms]
    flight.input_tokens = generation.input_tokens
    flight.output_tokens = output.token_count
    if generation.step_tokens:
        flight.first_step_tokens = generation.step_tokens[0]
    flight.counts_estimated = exchange.counts_estimated
    flight.steps_estimated = exchange.steps_estimated
    flight.first_token_time = exchange.first_token_time
    flight.cache = generation.cache
    flight.prompt_prefix = exchange.prompt_prefix
    if output.token_ids is not None:
        flight.token_ids = list(output.token_ids)
    flight.end_token_at = output.end_token_at
    flight.hidden_tokens = exchange.hidden_tokens
    _copy_thought(flight, generation)
    flight.cut_for_repeating = output.finish_reason == "repetition"
    flight.end(sent_s + generation.e2e_ms / 1000)


def _copy_thought(flight: Flight, generation: Generation) -> None:
    """Copy a reply's thought and answer into its flight, with the time at which the answer began."""
    (output,) = generation.outputs
    exchange = generation.exchange
    assert exchange
    flight.thought = output.thought
    flight.answer = output.answer
    flight.thinking_tokens = output.thinking_tokens
    flight.thinking_estimated = exchange.thinking_estimated
    flight.answered_s = None
    if flight.sent_s is not None and exchange.first_answer_ms is not None:
        flight.answered_s = flight.sent_s + exchange.first_answer_ms / 1000


async def _new_session(address: Address) -> aiohttp.ClientSession:
    """Open a session with the certificates and the proxy that httpx uses for `ovbench run`.

    It has no timeouts, since the load generator owns the deadlines.
    """
    # True is aiohttp's default.
    ssl_context = httpx.create_ssl_context() if address.scheme == "https" else True
    is_direct = address.is_loopback or urllib.request.proxy_bypass(address.authority)
    proxies = {} if is_direct else urllib.request.getproxies()
    trace = aiohttp.TraceConfig()
    # This signal comes just before the headers and the body are written.
    trace.on_request_chunk_sent.append(_on_sending)
    return aiohttp.ClientSession(
        trace_configs=[trace],
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ttl_dns_cache=None, ssl=ssl_context),
        proxy=proxies.get(address.scheme) or proxies.get("all"),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


async def _on_sending(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    """Tell a request that it is about to leave, if it gave a callback for that."""
    if context.trace_request_ctx:
        context.trace_request_ctx["sending"]()


async def _read_at_most(size: int, response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as short_read:
        return short_read.partial


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files to `count` if possible. Each stream takes one, and macOS allows 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # A negative limit stands for none.
        if 0 <= soft < count:
            new_soft = count if hard < 0 else min(count, hard)
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))
