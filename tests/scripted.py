"""A Runtime whose every token and millisecond is known. It runs in the real worker process.

A word is a token. The answer is 11, 12, 13 and the end token; after that 7, 8, 9 go round for ever.
The first token takes 2 ms for each input token, and each later one 10 ms. Words in the prompt misbehave.
"""

import itertools
import json
import os
import random
import re
import time
from pathlib import Path

from ovbench.pipelines.text.prompting import check_length
from ovbench.pipelines.text.protocols import Gauges
from ovbench.schema.backend import TurnInput
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from ovbench.schema.trial import Generation, Output
from tests.in_process import crash

RUNTIME = __name__
END = 2
FIRST_CALL_EXTRA_MS = 500.0


def list_devices():
    names = json.loads(os.environ.get("SCRIPTED_DEVICES", '["CPU", "GPU.0", "GPU.1", "NPU"]'))
    return [Device(name=name, full_name=f"Scripted {name}", driver="1.2.3") for name in names]


def check_case(case):
    if "NONSENSE" in case.properties:
        raise InputError(f"{case.device} has no property NONSENSE.")


def open_backend(case, location):
    return ScriptedBackend(case)


def _only_once(name):
    marker = Path(os.environ["SCRIPTED_FOLDER"], name)
    first = not marker.exists()
    marker.touch()
    return first


class ScriptedBackend:
    def __init__(self, case):
        self.case = case
        self.calls = 0
        self.caching = self.cached = False
        self.words = []
        self.vocabulary = {}

    def describe(self):
        return Description(
            backend="scripted",
            execution_devices=(self.case.device,),
            attention="PA",
            threads=min(self.case.threads or 4, 4),
            eos_token_id=END,
            stop_token_ids=(END,),
        )

    def render(self, formatting, messages, *, reply=True):
        return " ".join(message.content for message in messages)

    def encode(self, text, *, add_special_tokens=False):
        # The spaces belong to the words, so that a text comes back as it was.
        words = re.findall(r"\s*\S+(?:\s+$)?", text)
        return [self.vocabulary.setdefault(word, 100 + len(self.vocabulary)) for word in words]

    def decode(self, ids, *, special_tokens=False):
        words = {token: word for word, token in self.vocabulary.items()}
        shown = [token for token in ids if special_tokens or token != END]
        return "".join(
            words.get(token, f" t{token}" if index else f"t{token}") for index, token in enumerate(shown)
        )

    def prepare(self, workload, messages):
        self.words = messages[-1].content.split()
        ids = (
            [100] * workload.input_tokens
            if workload.input_tokens
            else self.encode(self.render(None, messages))
        )
        check_length(self.case, workload, len(ids))
        return TurnInput(token_ids=ids, templated=False, tokenize_ms=0.5)

    def load(self, demand):
        if self.case.properties.get("LOAD") == "refuse":
            raise RuntimeError("Exception from src/plugin.cpp:12:\nno room on the device")
        if self.case.properties.get("LOAD") == "crash":
            crash(9)
        self.caching = self.case.prefix_cache or demand.keep_history

    def submitter(self, demand):
        self.load(demand)
        return ScriptedSubmitter(describe=self.describe, crash_at=self.case.properties.get("CRASH_AT"))

    def forget(self):
        self.cached = False

    def generate(self, workload, prepared, sink=None):
        self._misbehave(warming_up=workload.max_new_tokens <= 4)
        time.sleep(self.case.properties.get("PAUSE_S", 0))
        ids = self._tokens(workload)
        if sink and "escape" in self.words:
            sink("\x1b]0;title\x07\r\x9b2J")
        if sink:
            ids = list(itertools.takewhile(lambda token: sink(f"t{token} "), ids))
        end = ids.index(END) + 1 if END in ids else None
        ttft_ms = 1.0 if self.cached else 2.0 * len(prepared.token_ids)
        ttft_ms += FIRST_CALL_EXTRA_MS if self.calls == 0 else 0
        noise = self.case.properties.get("NOISE", 0)
        step_ms = self.case.properties.get("STEP_MS", 10) * random.lognormvariate(0, noise)
        times = [ttft_ms + step_ms * step for step in range(len(ids))]
        output = Output(
            token_ids=ids,
            token_count=len(ids),
            finish_reason="stop" if workload.mode == "eos" and end else "length",
            end_token_at=end,
            text=self.decode(ids),
            answer=self.decode(ids[:end]),
            tail=self.decode(ids[end:], special_tokens=True) if end and end < len(ids) else None,
        )
        if "ponder" in self.words:
            # The first two tokens are its thought.
            thought = {"thought": self.decode(ids[:2]), "answer": self.decode(ids[2:end])}
            output = output.model_copy(update={"thinking_tokens": min(2, len(ids)), **thought})
        warm, self.cached = self.cached, self.caching
        self.calls += 1
        return Generation(
            input_tokens=len(prepared.token_ids),
            outputs=[output] * workload.batch,
            step_times_ms=times,
            step_tokens=[workload.batch] * len(ids),
            e2e_ms=times[-1] + 1,
            tokenize_ms=prepared.tokenize_ms,
            cache="warm" if warm else "cold",
            streamed=bool(sink),
        )

    def _tokens(self, workload):
        answer = [11, 12, 13, END]
        if "loop" in self.words:
            answer = [11]
        if "stuck" in self.words:
            answer = [0] * 99
        if "vary" in self.words:
            answer = [20 + self.calls, END]
        limit = workload.max_new_tokens - ("short" in self.words)
        ids = list(itertools.islice(itertools.chain(answer, itertools.cycle([7, 8, 9])), limit))
        return ids[: ids.index(END) + 1] if workload.mode == "eos" and END in ids else ids

    def _misbehave(self, warming_up):
        if "crash-in-warm-up" in self.words:
            crash(3)
        if warming_up:
            return
        if "crash-once" in self.words and _only_once("crashed"):
            os.write(2, b"out of luck\n")
            crash(3)
        if "hang-once" in self.words and _only_once("hung"):
            time.sleep(600)
        if "raise" in self.words:
            raise RuntimeError(f"cannot read {Path.home() / 'model.bin'}")
        if "noisy" in self.words:
            os.write(1, b'{"result": "a library prints to stdout"}\n')


class ScriptedSubmitter:
    """Serves `slots` requests at a time in order of arrival: 20 ms to the first token, 10 to each later one.

    A prompt of the token 0 gets no room, and one of the token 1 no answer.
    """

    spacing_s = 0.0

    def __init__(self, slots=2, clock=time.perf_counter, sleep=time.sleep, describe=None, crash_at=None):
        self.describe = describe
        self.clock, self.sleep, self.crash_at = clock, sleep, crash_at
        self.free_at_s = [0.0] * slots
        self.ends_s = {}

    def submit(self, flight):
        flight.sent_s, flight.cache = self.clock(), "cold"
        if len(self.ends_s) + 1 == self.crash_at:
            crash(3)
        if flight.prepared.token_ids in ((0,), (1,)):
            self.ends_s[flight] = float("inf") if flight.prepared.token_ids[0] else flight.sent_s
            return
        self.free_at_s.sort()
        start_s = max(flight.sent_s, self.free_at_s[0])
        flight.input_tokens, flight.output_tokens = (
            len(flight.prepared.token_ids),
            flight.workload.max_new_tokens,
        )
        flight.step_times_s = [start_s + 0.02 + 0.01 * step for step in range(flight.output_tokens)]
        flight.answer = "t11"
        self.free_at_s[0] = self.ends_s[flight] = flight.step_times_s[-1]

    def advance(self, wait_s):
        self.sleep(max(0.0, min([wait_s, *(end_s - self.clock() for end_s in self.ends_s.values())])))
        ended = [flight for flight, end_s in self.ends_s.items() if end_s <= self.clock()]
        for flight in ended:
            flight.end(self.ends_s.pop(flight), *(() if flight.step_times_s else ("dropped", "no room.")))
        return ended

    def cancel(self, flight):
        del self.ends_s[flight]

    def settle(self, flights):
        return Gauges("runtime")
