import io
import os
import re
import time

import pytest

import ovbench as api
from ovbench.features.chat.loop import ChatLoop
from ovbench.features.chat.run import open_chat
from ovbench.runner.run import RunRequest
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.commands import on_a_terminal, ovbench_json

TURN_LINE = (
    r"\[(\d+) in, (\d+) out \| first token [\d,.]+ ms \((\w+)\) "
    r"\| [\d,.-]+ tok/s \| (\w+) \| context (\d+) of"
)


def test_piped_turns_give_a_row_each_and_an_ordinary_result(smol_ir, tmp_path):
    turns = "\ufeffWhat is the capital of France?\r\n\r\nAnd of Italy?\r\n"
    printed = ovbench_json("chat", smol_ir, "--max-new-tokens", 16, "--out", tmp_path / "c", input=turns)
    first, second = printed["rows"]
    assert (first["text"], first["input_tokens"], first["cache"]) == (
        "The capital of France is Paris.",
        37,
        "cold",
    )
    assert (second["turn"], second["cache"], second["streamed"], "Rome" in second["text"]) == (
        2,
        "warm",
        True,
        True,
    )
    assert second["input_tokens"] > 37 + 8
    assert api.read_results(tmp_path / "c").rows == printed["rows"]
    assert (tmp_path / "c" / "plots" / "speed.png").exists()


@pytest.fixture
def chatting(smol_ir, tmp_path):
    with on_a_terminal("chat", smol_ir, "--out", tmp_path / "c") as started:
        yield started


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_on_a_terminal(chatting, tmp_path):
    terminal, process = chatting

    def say(keys, expected=TURN_LINE):
        terminal.expect_exact("\x1b[?2004h")  # The line editor has taken the keyboard.
        terminal.expect_exact(">")
        time.sleep(0.3)  # It loads its history after the first drawing.
        terminal.send(keys + "\r")
        terminal.expect(expected)
        return terminal.match.groups()

    assert say("hat is the capital of France?\x01W") == ("37", "8", "cold", "stop", "45")
    say("Write a long story about a lighthouse keeper who finds a map.", r"\x1b\[\?2004l")
    terminal.expect(r"(\w+,? ){4}")
    terminal.send("\x03")
    terminal.expect(TURN_LINE)
    _, _, cache, reason, context = terminal.match.groups()
    assert (cache, reason) == ("warm", "cancelled")
    say("/limit 8", "Answers may have 8 tokens")
    assert int(say("Go on.")[0]) > int(context), "the stopped answer is still part of the conversation"
    say("/reset", "forgotten")
    assert say("\x1b[A" * 5)[:2] == ("37", "8")
    say("/stats", "chat1 turn 2")
    say("/help", "/quit")
    say("/quit", "Results:")
    terminal.read()
    assert process.wait() == 0
    assert [row["finish_reason"] for row in api.read_results(tmp_path / "c").rows][:2] == [
        "stop",
        "cancelled",
    ]


@pytest.fixture
def scripted_chat(scripted_runtime, scripted_ir, tmp_path, monkeypatch, capsys):
    def talk(*lines):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(lines).encode())))
        )
        plan = parse_plan({"models": scripted_ir, "prompt": "Hello", "mode": "eos", "max_new_tokens": 16})
        with open_chat(
            RunRequest(plan, out=tmp_path / "c", command=None, progress=Progress(), runtime=scripted_runtime)
        ) as chat:
            ChatLoop(chat, to_stderr=False).run()
        return api.read_results(tmp_path / "c"), capsys.readouterr()

    return talk


def test_the_turn_line_has_runs_figures_and_marks_a_loop(scripted_chat):
    _, printed = scripted_chat("/system be brief", "one two", "loop")
    assert "[4 in, 4 out | first token 1.0 ms (warm) | 100 tok/s | stop | context 8 of 2,048]" in printed.out
    assert "length | context 24 of 2,048 | LOOPS every 3 tokens]" in printed.out


def test_the_turn_line_tells_what_came_of_a_thought(scripted_chat):
    _, printed = scripted_chat("ponder", "/reset", "/limit 2", "ponder")
    answered, cut = [line for line in printed.out.splitlines() if line.startswith("[")]
    assert "first token 1.0 ms (warm) | answer after 21.0 ms and 2 tokens of thought |" in answered
    assert "NO ANSWER: the limit ended the thought" in cut


def test_a_full_context_gives_a_choice_and_cuts_nothing(scripted_chat):
    long = "word " * 1100
    results, printed = scripted_chat(long, "short", long, "/drop", long)
    assert re.search(r"context is full.* is 2,207 tokens", printed.err)
    assert all(choice in printed.err for choice in ("/drop", "/reset", "/limit"))
    assert [row["input_tokens"] for row in results.rows] == [1100, 1104, None, 1104]
    assert not results.ok


def test_a_crash_costs_one_turn_and_keeps_the_conversation(scripted_chat):
    results, printed = scripted_chat("one", "crash-once", "two")
    assert "exited with code 3" in printed.err
    assert [row["input_tokens"] for row in results.rows] == [1, None, 5]


def test_control_characters_from_the_model_do_not_reach_the_terminal(scripted_chat):
    _, printed = scripted_chat("escape")
    assert "\\x1b]0;title\\x07\\r\\x9b2J" in printed.out
    assert not re.search("[\x1b\x07\r\x9b]", printed.out)
