"""A loopback server whose tokens and delays are known, in the dialect of each server that we recognise.

    python -m tests.servers.scripted --dialect vllm --ttft-ms 50 --gap-ms 10    # prints its address

A word with the spaces before it is a token. The answer is `Script.answer` and an end token; made to go on,
it repeats " la di da". Token n leaves `ttft_ms + n * gap_ms` after the request has come and found a slot.
Model Server's text leaves later than that: see `held_back`.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass

from ovbench.pipelines.text.prompting import common_prefix_length

END = "<end>"
OWNERS = {"llama-server": "llamacpp", "vllm": "vllm", "model-server": "OVMS", "plain": "someone"}
PLAIN_FIELDS = {
    *("model", "messages", "prompt", "max_tokens", "stream", "stream_options", "temperature", "top_p"),
    *("frequency_penalty", "presence_penalty", "seed", "stop", "echo", "logprobs", "tools"),
}
FAULTS = ("error", "old-error", "cut", "ended-early", "stall", "garbage", "flood", "429", "500", "redirect")
WORDS = "the engine fell over"


@dataclass
class Script:
    """It may be changed while the server runs."""

    dialect: str = "plain"
    ttft_ms: float = 5.0
    gap_ms: float = 1.0
    slots: int = 1024
    """Requests that are served at once. The others wait."""
    models: tuple[str, ...] = ("scripted",)
    context: int = 4096
    model_path: str | None = None
    answer: str = "Paris is the capital of France."
    """A | also parts two tokens, and is not sent. {asked} stands for the last message."""
    reasoning: str = ""
    thinking_switch: str = ""
    """The template's variable that turns `reasoning` off."""
    hides_reasoning: bool = False
    """It is then only counted."""
    special_tokens: tuple[str, ...] = ()
    """They have ids, and no text in a stream."""
    tokens_per_chunk: int = 1
    usage: bool = True
    echo: bool = True
    always_caches: bool = False
    """And reports its hits."""
    keeps_prefixes: bool = False
    """It reports as cached what a prompt shares with the one before, as a slot of llama-server does."""
    cached_tokens: int = 0
    """So many it reports even of a new prompt, as of a long template."""
    caches_secretly: bool = False
    """A prompt whose first words it has had before takes no time to read."""
    legacy: bool = False
    """Model Server's pipeline that does not mark the first token."""
    obeys_ignore_eos: bool = True
    end_token: str = END
    """What the server stops at. Its template closes a turn with END in any case."""
    obeys_allowed_token_ids: bool = True
    template_drops: tuple[str, ...] = ()
    """What its template leaves out: "tools", "tool_calls", or the messages of the role "tool"."""
    key: str = ""
    fault: str = ""
    fault_from: int = 1
    """The first generation that has the fault, counted from 1."""
    fault_every: int = 1


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict
    body: dict


class RefusedError(Exception):
    pass


def split(text):
    return re.findall(rf"<bos>|{END}|\s*(?:(?!{END})\S)+|\s+", text)


def render(messages, reply=True):
    turns = "".join(f"[{each['role']}] {each['content']}{END}" for each in messages)
    return turns + ("[assistant]" if reply else "")


def as_plain_messages(body, drops):
    """Writes the tools, which come first, and the calls as messages' text, unless `drops` has them."""
    messages = []
    if "tools" in body and "tools" not in drops:
        messages.append({"role": "tools", "content": json.dumps(body["tools"])})
    for message in body["messages"]:
        content = message["content"] or ""
        if "tool_calls" in message and "tool_calls" not in drops:
            content += json.dumps(message["tool_calls"])
        if message["role"] not in drops:
            messages.append({"role": message["role"], "content": content})
    return messages


def held_back(tokens):
    """The text that Model Server lets out at each token.

    It keeps the last two tokens back, except at the end of a line and of the answer.
    """
    line = []
    for index, token in enumerate(tokens, start=1):
        line.append("" if token == END else token)
        kept = 0 if token.endswith("\n") or index == len(tokens) else 2
        free, line = line[: max(0, len(line) - kept)], line[max(0, len(line) - kept) :]
        yield "".join(free)


def log_prob(token):
    return -len(token) / 10


class ScriptedServer:
    def __init__(self, script):
        self.script = script
        self.url = None
        self.requests = []
        self.generations = []
        """The bodies of the requests that asked for a stream."""
        self._last_prompt = []
        self.cache_hits = []
        """With `caches_secretly`, whether each of those was one."""
        self._starts = set()
        self.most_at_once = 0
        self._running = 0
        self._ids = {"<bos>": 0, END: 1}
        self._seen = set()

    async def start(self):
        self._slots = asyncio.Semaphore(self.script.slots)
        self._listener = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self._listener

    async def _connection(self, reader, writer):
        with (
            contextlib.closing(writer),
            contextlib.suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError),
        ):
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                came = time.perf_counter()
                self.requests.append(Received(first.split()[1], headers, json.loads(body or "{}")))
                try:
                    await self._serve(self.requests[-1], writer, came)
                except RefusedError as refusal:
                    status, words = refusal.args
                    _send_json(writer, self._error(words), status)

    async def _serve(self, request, writer, came):
        script, body = self.script, request.body
        base, path = "/v3" if script.dialect == "model-server" else "/v1", request.path.partition("?")[0]
        if script.key and (given := request.headers.get("authorization")) != f"Bearer {script.key}":
            raise RefusedError(401, f"incorrect API key: {given}")
        if path not in (f"{base}/completions", f"{base}/chat/completions"):
            return _send_json(writer, self._listing() if path == f"{base}/models" else self._own(path, body))
        if body.get("model") not in script.models:
            raise RefusedError(404, "no such model")
        if script.dialect == "plain" and (unknown := body.keys() - PLAIN_FIELDS):
            raise RefusedError(400, f"unrecognized argument: {min(unknown)}")
        if body.get("repeat_last_n", 0) < 0:
            raise RefusedError(400, "repeat_last_n must not be negative")
        prompt = self._prompt(body)
        if "allowed_token_ids" in body:
            return _send_json(writer, self._allowed_only(body))
        if not body.get("stream"):
            return _send_json(writer, self._echo(prompt, body))
        self.generations.append(body)
        waits = self._slots.locked()
        async with self._slots:
            self._running += 1
            self.most_at_once = max(self.most_at_once, self._running)
            try:
                return await self._stream(prompt, body, writer, time.perf_counter() if waits else came)
            finally:
                self._running -= 1

    def _listing(self):
        own = {"vllm": {"max_model_len": self.script.context}, "llama-server": {"meta": {"n_vocab": 50000}}}
        card = {"owned_by": OWNERS[self.script.dialect], **own.get(self.script.dialect, {})}
        return {"object": "list", "data": [{"id": name, **card} for name in self.script.models]}

    def _own(self, path, body):
        """The endpoints that are no part of the OpenAI protocol."""
        reply = body.get("add_generation_prompt", True)
        match self.script.dialect, path:
            case "llama-server", "/props":
                settings = {"n_ctx": self.script.context}
                tokens = {"bos_token": "<bos>", "eos_token": END}
                facts = {"build_info": "b1", "model_path": self.script.model_path}
                return {"default_generation_settings": settings, **facts, **tokens}
            case "llama-server", "/apply-template":
                return {"prompt": self._render(body, reply)}
            case "llama-server", "/tokenize":
                return {"tokens": self._encode(["<bos>"] * body["add_special"] + split(body["content"]))}
            case "vllm", "/tokenize" if "messages" in body:
                return {"tokens": self._encode(["<bos>", *split(self._render(body, reply))])}
            case "vllm", "/tokenize":
                return {
                    "tokens": self._encode(["<bos>"] * body["add_special_tokens"] + split(body["prompt"]))
                }
            case "llama-server" | "vllm", "/detokenize":
                key = "prompt" if self.script.dialect == "vllm" else "content"
                return {key: "".join(self._decode(body["tokens"]))}
            case ("vllm", "/version") | ("model-server", "/v2"):
                return {"version": "1.2.3"}
        raise RefusedError(404, "not found")

    def _render(self, body, reply=True):
        text = render(as_plain_messages(body, self.script.template_drops), reply)
        return text + " [brief]" if self._is_told_not_to_think(body) else text

    def _is_told_not_to_think(self, body):
        return body.get("chat_template_kwargs", {}).get(self.script.thinking_switch) is False

    def _encode(self, tokens):
        return [self._ids.setdefault(token, len(self._ids)) for token in tokens]

    def _decode(self, ids):
        tokens = list(self._ids)
        return [tokens[each] for each in ids]

    def _prompt(self, body):
        prompt = self._render(body) if "messages" in body else body["prompt"]
        if isinstance(prompt, list) and self.script.dialect in ("model-server", "plain"):
            raise RefusedError(400, "prompt is not a string")
        tokens = self._decode(prompt) if isinstance(prompt, list) else ["<bos>", *split(prompt)]
        if len(tokens) > self.script.context:
            raise RefusedError(400, "the prompt exceeds the context")
        return tokens

    def _echo(self, prompt, body):
        echoes = self.script.echo and body.get("echo")
        tokens = (prompt if echoes else []) + [" la"] * max(body["max_tokens"], not echoes)
        if self.script.always_caches and tuple(prompt) in self._seen:
            # GenAI echoes only what it has computed.
            tokens = tokens[len(prompt) - 1 :]
        self._seen.add(tuple(prompt))
        values = [None if echoes and not index else log_prob(token) for index, token in enumerate(tokens)]
        shown = ["" if token == "<bos>" else token for token in tokens]
        choice = {"text": "".join(shown), "logprobs": {"tokens": shown, "token_logprobs": values}}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

    def _allowed_only(self, body):
        token = self._decode(body["allowed_token_ids"])[0] if self.script.obeys_allowed_token_ids else " la"
        stops = token == self.script.end_token
        ids = self._encode([token] * (1 if stops else body["max_tokens"]))
        return {"choices": [{"text": "", "token_ids": ids, "finish_reason": "stop" if stops else "length"}]}

    def _tokens(self, body):
        """Each with the field of a chat delta that it goes in."""
        script = self.script
        thought = "reasoning" if script.dialect == "vllm" else "reasoning_content"
        reasoning = "" if self._is_told_not_to_think(body) else script.reasoning
        tokens = [(thought, each) for each in split(reasoning)]
        answer = script.answer.replace("{asked}", body.get("messages", [{}])[-1].get("content", ""))
        tokens += [("content", each) for part in answer.split("|") for each in split(part)]
        goes_on = body.get("ignore_eos") and script.obeys_ignore_eos
        tokens += [] if goes_on and script.dialect == "llama-server" else [("content", script.end_token)]
        tail = itertools.cycle(("content", each) for each in split(" la di da")) if goes_on else ()
        tokens = list(itertools.islice(itertools.chain(tokens, tail), body["max_tokens"]))
        return tokens, "stop" if not goes_on and tokens[-1][1] == script.end_token else "length"

    def _usage(self, prompt, body, count):
        dialect, key = self.script.dialect, (tuple(prompt), body.get("cache_salt"))
        may_hit = self.script.always_caches or body.get("cache_prompt", True)
        cached = len(prompt) - 1 if may_hit and key in self._seen else 0
        self._seen.add(key)
        if may_hit and self.script.keeps_prefixes:
            cached = common_prefix_length(self._last_prompt, prompt[:-1])
        self._last_prompt = list(prompt)
        cached = max(cached, self.script.cached_tokens)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        if self.script.hides_reasoning:
            usage["completion_tokens_details"] = {
                "reasoning_tokens": min(count, len(split(self.script.reasoning)))
            }
        if dialect == "llama-server":
            return {"usage": usage, "timings": {"cache_n": cached}}
        details = {"prompt_tokens_details": {"cached_tokens": cached}} if self.script.always_caches else {}
        return {"usage": usage | details}

    async def _stream(self, prompt, body, writer, began):
        script, chat = self.script, "messages" in body
        since = len(self.generations) - script.fault_from
        fault = script.fault if since >= 0 and since % script.fault_every == 0 else ""
        if fault == "redirect":
            return _send_json(writer, {}, 307, f"Location: {self.url}/elsewhere\r\n")
        if fault.isdigit():
            raise RefusedError(int(fault), WORDS)
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        if chat and script.dialect != "model-server":
            _send_event(writer, {"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        tokens, reason = self._tokens(body)
        if script.dialect == "model-server":
            texts = held_back([token for _, token in tokens])
            tokens = [(field, text) for (field, _), text in zip(tokens, texts, strict=True)]
        ttft_ms = 0 if script.caches_secretly and self._is_cached(prompt) else script.ttft_ms
        for start in range(0, len(tokens), script.tokens_per_chunk):
            own = tokens[start : start + script.tokens_per_chunk]
            await _sleep_until(began + (ttft_ms + script.gap_ms * (start + len(own) - 1)) / 1000)
            if writer.is_closing():
                return None
            if fault and start >= min(2, len(tokens) - 1):
                return await self._misbehave(fault, writer)
            is_last = start + len(own) == len(tokens)
            for choice in self._choices(own, body, reason if is_last else None, is_first=not start):
                _send_event(writer, {"choices": [choice]})
        if script.usage and body.get("stream_options", {}).get("include_usage"):
            _send_event(writer, {"choices": [], **self._usage(prompt, body, len(tokens))})
        return _send_piece(writer, b"data: [DONE]\n\n", last=True)

    def _is_cached(self, prompt):
        start = tuple(prompt[:4])
        self.cache_hits.append(start in self._starts)
        self._starts.add(start)
        return self.cache_hits[-1]

    def _choices(self, tokens, body, reason, is_first):
        def choice(text, reason):
            shown = {"delta": {tokens[0][0]: text} if text else {}} if "messages" in body else {"text": text}
            return {**shown, "finish_reason": reason}

        unsent = (END, self.script.end_token, *self.script.special_tokens)
        sent = [token for field, token in tokens if field == "content" or not self.script.hides_reasoning]
        text = "".join(token for token in sent if token not in unsent)
        if self.script.dialect == "vllm":
            ids = self._encode(token for _, token in tokens) if body.get("return_token_ids") else None
            return [choice(text, reason) | {"token_ids": ids}]
        if self.script.dialect == "model-server":
            return [choice(text, reason)] if text or reason or (is_first and not self.script.legacy) else []
        return [choice(text, None)] * bool(text) + [choice("", reason)] * bool(reason)

    async def _misbehave(self, fault, writer):
        error = json.dumps(self._error(WORDS + (f" for {self.script.key}" if self.script.key else "")))
        if fault == "cut":
            writer.close()
        elif fault == "stall":
            await asyncio.sleep(3600)
        elif fault == "flood":
            while True:
                _send_piece(writer, b"x" * 2**20)
                await writer.drain()
        else:
            spellings = {"model-server": error, "vllm": f"data: {error}\n\ndata: [DONE]\n\n"}
            last_words = {
                "error": spellings.get(self.script.dialect, f"data: {error}\n\n"),
                "old-error": f"error: {error}\n\n",
                "garbage": "data: <html>\n\n",
                "ended-early": ": bye\n\n",
            }
            _send_piece(writer, last_words[fault].encode(), last=True)

    def _error(self, words):
        return {"error": words if self.script.dialect == "model-server" else {"message": words, "code": 1}}


async def _sleep_until(moment):
    await asyncio.sleep(moment - time.perf_counter())
    # On Windows, asyncio's clock is so coarse that it wakes early.
    while (left_s := moment - time.perf_counter()) > 0:
        await asyncio.sleep(left_s)


def _send_json(writer, value, status=200, headers=""):
    body = json.dumps(value).encode()
    head = f"HTTP/1.1 {status} -\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)


def _send_event(writer, value):
    _send_piece(writer, f"data: {json.dumps(value)}\n\n".encode())


def _send_piece(writer, data, last=False):
    writer.write(b"%x\r\n%s\r\n" % (len(data), data) + (b"0\r\n\r\n" if last else b""))


@contextlib.contextmanager
def serving(script=None):
    """Yields the server, which runs in a thread of this process."""
    server, ready = ScriptedServer(script or Script()), threading.Event()
    stops = []

    async def serve():
        listener, stop, loop = await server.start(), asyncio.Event(), asyncio.get_running_loop()
        stops.append(lambda: loop.call_soon_threadsafe(stop.set))
        ready.set()
        await stop.wait()
        listener.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    assert ready.wait(30)
    try:
        yield server
    finally:
        stops[0]()
        thread.join()


def main():
    parser = argparse.ArgumentParser()
    for field in dataclasses.fields(Script):
        if field.type in (str, int, float):
            parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    with serving(Script(**vars(parser.parse_args()))) as server:
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
