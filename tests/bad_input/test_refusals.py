"""Far past each limit, the refusal comes within a capped memory, and names the limit."""

import contextlib
import functools
import gzip
import http.server
import itertools
import json
import struct
import sys
import threading
import zipfile

import pytest

from ovbench.inputs.prompts import load_prompts
from ovbench.schema.errors import OvbenchError
from ovbench.schema.input_limits import MAX_FILE_BYTES, MAX_RECORDS
from ovbench.store.reader import read_store
from tests.bad_input.capped import CAP_BYTES, ask_server, capped_child, command
from tests.builders import case, generation, stored, workload
from tests.features.llm_bench.reports import HEADER, llama_test
from tests.stub_ir import stub_ir

pytestmark = pytest.mark.slow
PROMPTS, CHOICES = ("run", "m", "--prompts"), ("quality", "m", "--choices")
PLAN, REPORT = ("sweep",), ("report",)
MANY = ",".join(map(str, range(1, 4001)))


def filled(start, unit, end="", size=MAX_FILE_BYTES - 1000):
    return lambda: start + unit * (size // len(unit)) + end


def plan(start, unit, end=""):
    return filled('models = "m"\n' + start, unit, end, size=10**6)


def sparse(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The child works in a folder that holds the model "m"."""
    folder = tmp_path_factory.mktemp("capped")
    stub_ir(folder / "m")
    with contextlib.chdir(folder), capped_child() as call:
        yield call


@pytest.fixture
def refusal(capped, tmp_path):
    def run(*words):
        code, said = capped(command, *words, "--out", tmp_path / "out")
        assert code == 2, said[:2000]
        assert len(said) < 2000
        assert not (tmp_path / "out").exists()
        return said

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_the_cap_holds_and_an_endless_file_stays_within_it(capped, refusal):
    with pytest.raises(MemoryError):
        capped(bytearray, CAP_BYTES)
    assert "larger than 32 MiB" in refusal(*PROMPTS, "/dev/zero")


FILES = {
    "lines.txt": (PROMPTS, filled("", "\n"), "more than 1,000,000 lines"),
    "many.txt": (PROMPTS, filled("", "Why?\n", size=4_900_000), "more than 100,000 prompts"),
    "wide.csv": (PROMPTS, filled("id,prompt\n", ","), "more than 16,384 cells"),
    "values.json": (PROMPTS, filled("[", "{}," * 20 + "\n", "{}]", 10**7), "more than 5,000,000 commas"),
    "deep.json": (PROMPTS, filled('{"prompt": ', "[", size=10**6), "nested more than 100"),
    "turns.json": (PROMPTS, filled('{"turns": [', '"a",', '"a"]}', 10**6), "more than 10,000 turns"),
    "many.jsonl": (CHOICES, filled("", "{}\n", size=2_900_000), "more than 100,000 items"),
    "large.toml": (PLAN, filled("", "#\n"), "larger than 1 MiB"),
    "arrays.toml": (PLAN, plan("threads = ", "["), "nested more than 100"),
    "tables.toml": (PLAN, plan("set = ", "{a = "), "nested more than 100"),
    "key.toml": (PLAN, plan("", "a.", "a = 1"), "nested more than 100"),
    "heading.toml": (PLAN, plan("[", '"a" . ', "a]"), "nested more than 100"),
    "number.toml": (PLAN, plan("seed = 0x", "f"), "more than 64 bits"),
    "list.toml": (PLAN, plan("threads = [", "1000,", "0," * 10 + "]"), "at most 200,000 values"),
    "text.toml": (PLAN, plan(f'max_new_tokens = [{MANY}]\nprompt = "', "a", '"'), "500,000,000 characters"),
    "rows.csv": (REPORT, filled(",".join(HEADER), "\n1", size=10**6), "more than 100,000 measurements"),
    "cells.csv": (REPORT, filled(",".join(HEADER) + "\n1", ","), "more than 16,384 cells"),
    "nested.json": (REPORT, filled("", "[", size=10**6), "nested more than 100"),
    "crowded.json": (REPORT, filled("[", "[]," * 20 + "\n", "[]]", 10**7), "more than 5,000,000 commas"),
    "samples.json": (
        REPORT,
        lambda: json.dumps(llama_test(8, 0, 1, samples_ns=[1] * 10 * MAX_RECORDS)),
        "more than 100,000 measurements",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_files(refusal, tmp_path, name):
    words, content, limit = FILES[name]
    (tmp_path / name).write_text(content(), encoding="ascii", newline="")
    assert limit in refusal(*words, tmp_path / name)
    (tmp_path / name).unlink()


def test_a_sample_is_drawn_from_a_file_past_the_limit(capped, refusal, tmp_path):
    record = json.dumps({"prompt": "Why?", "answer": "a" * 2**20}) + "\n"
    (path := tmp_path / "large.jsonl.gz").write_bytes(gzip.compress(record.encode()) * 40)
    assert "--sample N" in refusal(*PROMPTS, path)
    assert len(capped(functools.partial(load_prompts, sample=3), str(path))) == 3


def test_a_workbook_is_measured_unpacked(refusal, tmp_path):
    with zipfile.ZipFile(tmp_path / "f.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", bytes(MAX_FILE_BYTES + 1))
    assert "larger than 32 MiB unpacked" in refusal(*PROMPTS, tmp_path / "f.xlsx")


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("run m --input-tokens 2000000000", "10000000"),
        ("run m --depth 2000000000", "10000000"),
        ("run m --max-new-tokens 2000000000", "10000000"),
        ("run m --batch 2000000000", "the limit is 4,096"),
        ("run m --batch 1000 --beams 1000", "the limit is 4,096"),
        ("run m --repeats 2000000000", "100000"),
        ("run m --timeout 1000h", "30 days"),
        ("run m --input-tokens MANY --max-new-tokens MANY --depth MANY", "the limit is 200,000"),
        ("run m --threads MANY --set A=MANY --set B=MANY", "the limit is 20,000"),
        ("run m --max-new-tokens MANY --repeats 100000", "the limit is 1,000,000"),
        ("load m --concurrency 2000000", "4096"),
        ("load m --rate 100000 --duration 700h", "1 to 100,000"),
        ("load m --concurrency MANY --max-new-tokens MANY", "the limit is 1,000,000"),
        ("load m --kv-cache-tokens MANY --max-batched-tokens MANY", "the limit is 20,000"),
        ("llm-bench -m m -t text_gen_chat --chat_iter 2000000000", "1 to 10,000"),
        ("llm-bench -m m -bs 2000000000", "Lower --batch_size or --num_beams"),
    ],
)
def test_options(refusal, words, limit):
    assert limit in refusal(*words.replace("MANY", MANY).split())


def gguf_start(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQQ", 3, tensors, keys, 1) + b"k" + rest


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        (gguf_start(2**24, 0), "more than 100,000 keys and tensors"),
        (gguf_start(0, 2**63), "more than 100,000 keys and tensors"),
        (gguf_start(0, 1, struct.pack("<IIQ", 9, 0, 2**28)), "more than 5,000,000 items"),
        (gguf_start(0, 1, struct.pack("<IIQ", 9, 8, 2**25)), "more than 5,000,000 items"),
        (gguf_start(0, 1, struct.pack("<IQ", 8, 2**28)), "over 256 MiB"),
    ],
    ids=["tensors", "keys", "numbers", "strings", "string"],
)
def test_a_gguf_header_that_claims_as_much_as_its_file_holds(refusal, tmp_path, start, limit):
    file = sparse(tmp_path / "m.gguf", start, 300 * 2**20)
    assert limit in refusal("run", file)
    file.unlink()


@pytest.mark.parametrize("name", ["openvino_model.xml", "config.json"])
def test_weights_under_the_name_of_a_description(refusal, tmp_path, name):
    (tmp_path / "openvino_model.xml").touch()
    file = sparse(tmp_path / name, b"", 300 * 2**20)
    assert "larger than 256 MiB" in refusal("run", tmp_path)
    file.unlink()


@contextlib.contextmanager
def replying(method, status, pieces):
    """A server that answers this method with the pieces, and is otherwise one with a single model."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status if self.command == method else 200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.writelines(pieces if self.command == method else [b'{"data": [{"id": "m"}]}'])

        do_GET = do_POST = answer  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def endless(unit, start=b""):
    return itertools.chain([start], itertools.repeat(unit * (2**16 // len(unit))))


def once(start, unit, count, end):
    return (piece * times for piece, times in ((start, 1), (unit, count), (end, 1)))


TOKEN = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"la " * 50)
REPLIES = {
    "list": ("GET", 200, endless(b" "), 16, "over 64 MiB"),
    "list-of-objects": ("GET", 200, once(b'{"data": [', b"{},", 2 * 10**7, b"{}]}"), 16, "5,000,000 commas"),
    "list-of-errors": ("GET", 200, once(b'{"data": [', b"0,", 4 * 10**6, b"0]}"), 16, "lists no models"),
    "list-nested": ("GET", 200, once(b'{"data": ', b"[", 10**6, b""), 16, "lists no models"),
    "error": ("POST", 500, endless(b"no "), 16, 'answered 500: "no no'),
    "tokens": ("POST", 200, endless(TOKEN), 16, "over 16 MiB"),
    "comments": ("POST", 200, endless(b": %s\n" % (b"ping" * 50)), 16, "over 16 MiB"),
    "line": ("POST", 200, endless(b"a", b"data: "), 10**7, "over 16 MiB"),
    "event": ("POST", 200, endless(b"data: [\n"), 10**7, "not of the protocol"),
    "choices": ("POST", 200, once(b'data: {"choices": [', b"{},", 2 * 10**6, b"{}]}\n\n"), 16, "protocol"),
    "values": ("POST", 200, once(b'data: {"error": [', b"[],", 5 * 10**6, b"[]]}\n\n"), 16, "too large"),
}


@pytest.mark.parametrize("name", REPLIES)
def test_replies(capped, name):
    *reply, max_new_tokens, limit = REPLIES[name]
    with replying(*reply) as url, pytest.raises(OvbenchError, match=limit):
        capped(ask_server, url, max_new_tokens)


def test_a_result_past_the_limits_of_other_files_opens_whole(tmp_path):
    text = "[{," * (MAX_FILE_BYTES // 3 + 1)
    written = stored([(case(), workload(text=text), generation(text=text[: len(text) // 2 + 1]))])
    (tmp_path / "run.json").write_text(written.record.model_dump_json())
    (tmp_path / "trials.jsonl").write_text(written.trials[0].model_dump_json())
    assert read_store(tmp_path) == written
