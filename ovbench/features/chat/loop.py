"""Reading turns and commands, and showing answers with their figures."""

import contextlib
import functools
import io
import signal
import sys
from collections.abc import Callable, Iterator

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.cli.console import print_text
from ovbench.cli.show import show_findings, show_paragraph, show_table
from ovbench.features.chat.run import Chat
from ovbench.pipelines.text.tables import method_notes, timing_table
from ovbench.schema.errors import InputError, OvbenchError, TooLongError
from ovbench.schema.text import counted, excerpt, printable

_HELP = """\
/reset        forget the conversation
/system TEXT  set the system prompt; /system shows it, /system none removes it
/drop [N]     forget the oldest N turns (default 1)
/limit N      allow answers of up to N tokens
/stats        the figures of every turn so far
/help         this list
/quit         end, as Ctrl-D does
Ctrl-C stops an answer and keeps the conversation. To send a line that starts with /, start it with //."""
_FULL_CONTEXT_CHOICES = (
    "Nothing was cut, and nothing was sent. /drop N forgets the oldest turns, /reset forgets all, and\n"
    "/limit N reserves less for the answer. Then send your message again."
)


class ChatLoop:
    def __init__(self, chat: Chat, *, to_stderr: bool) -> None:
        self._chat = chat
        self._to_stderr = to_stderr
        self._say = functools.partial(print_text, stderr=to_stderr)
        self._interactive = sys.stdin.isatty()
        self._commands: dict[str, Callable[[str], None]] = {
            "/reset": self._reset,
            "/system": self._system,
            "/drop": self._drop,
            "/limit": self._limit,
            "/stats": self._stats,
            "/help": lambda _: self._say(_HELP),
        }

    def run(self) -> None:
        record = self._chat.recorder.writer.record
        show_findings([each.finding for each in record.model_findings], stderr=self._to_stderr)
        if self._interactive:
            case = self._chat.case
            self._say(f"{case.label} on {case.device}. /help lists the commands.", style="dim")
        for line in _typed_lines() if self._interactive else _piped_lines():
            word, _, argument = line.strip().partition(" ")
            if word in ("/quit", "/exit"):
                return
            if word.startswith("/") and not word.startswith("//") and word[1:].isalpha():
                self._command(word, argument.strip())
            elif word:
                self._turn(line.replace("//", "/", 1) if word.startswith("//") else line)

    def _command(self, word: str, argument: str) -> None:
        try:
            if word not in self._commands:
                raise InputError(f"there is no command {word}.", "/help lists them.")
            self._commands[word](argument)
        except OvbenchError as error:
            print_text(f"error: {error}", stderr=True)

    def _turn(self, question: str) -> None:
        if not self._interactive:
            self._say(f"> {question}", style="bold")
        try:
            with self._streaming() as on_text:
                row = self._chat.ask(question, on_text)
        except OvbenchError as error:
            if isinstance(error, InputError) and not self._interactive:
                # No one is there to choose, and a script must see that the turn went unanswered.
                self._chat.record_failure(question, error)
            if isinstance(error, TooLongError):
                error = InputError(error.cause, _FULL_CONTEXT_CHOICES)
            elif not isinstance(error, InputError):
                self._say("")
                error = OvbenchError(error.cause, "The conversation is kept, without this turn.")
            print_text(f"error: {error}", stderr=True)
        else:
            self._say(f"\n{_turn_line(row, self._chat.room)}\n", style="dim")

    @contextlib.contextmanager
    def _streaming(self) -> Iterator[Callable[[str], None]]:
        """On a terminal the first Ctrl-C stops the answer at its next piece; a second one ends the chat."""
        stream, presses = sys.stderr if self._to_stderr else sys.stdout, 0

        def on_interrupt(*_: object) -> None:
            nonlocal presses
            presses += 1
            if presses > 1 or not self._interactive:
                raise KeyboardInterrupt

        def on_text(piece: str) -> None:
            if presses:
                self._chat.cancel()
            print(printable(piece), end="", file=stream, flush=True)

        usual = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield on_text
        finally:
            signal.signal(signal.SIGINT, usual)

    def _reset(self, _: str) -> None:
        self._chat.reset()
        self._say("The conversation is forgotten.")

    def _system(self, text: str) -> None:
        if text:
            self._chat.set_system(None if text == "none" else text)
        self._say(f"System prompt: {self._chat.system or '(none of yours; the template may add one)'}")

    def _drop(self, argument: str) -> None:
        self._say(f"Forgot the oldest {counted(self._chat.drop_oldest(_count(argument or '1')), 'turn')}.")

    def _limit(self, argument: str) -> None:
        if argument:
            self._chat.set_limit(_count(argument))
        self._say(f"Answers may have {counted(self._chat.max_new_tokens, 'token')}.")

    def _stats(self, _: str) -> None:
        if rows := build_rows(self._chat.recorder.stored):
            show_table(timing_table(rows), stderr=self._to_stderr)
            show_paragraph(" ".join(method_notes(rows)), style="dim", stderr=self._to_stderr)
        else:
            self._say("There has been no turn yet.")


def _turn_line(row: SpeedRow, room: int | None) -> str:
    def shown(key: str) -> str:
        return ("~" if key in row["estimates"] else "") + metric_of(key).show(row[key])

    used = row["input_tokens"] + row["output_tokens"]
    parts = [
        f"{shown('input_tokens')} in, {shown('output_tokens')} out",
        f"first token {shown('ttft_ms')} ms ({row['cache'] or 'cache unknown'})",
        f"{shown('decode_tok_s')} tok/s",
        "cut for repeating" if row["finish_reason"] == "repetition" else row["finish_reason"],
        f"context {used:,}" + (f" of {room:,}" if room else ""),
        f"LOOPS every {counted(row['loop_period'], row.repetition_unit)}" if row["loop_period"] else "",
    ]
    return f"[{' | '.join(filter(None, parts))}]"


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise InputError(f'"{excerpt(text)}" is not a count.', "Give a whole number above 0.")
    return int(text)


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    # Where stdout is piped or holds the JSON, the prompt goes to the terminal all the same.
    session: PromptSession[str] = PromptSession("> ", output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    """Line by line, so that a program can answer what the model said."""
    assert isinstance(sys.stdin, io.TextIOWrapper)
    start = sys.stdin.buffer.peek(2)[:2]
    sys.stdin.reconfigure(
        encoding="utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig",
        errors="surrogateescape",
        newline=None,
    )
    for number, line in enumerate(sys.stdin, start=1):
        try:
            line.encode()
        except UnicodeEncodeError:
            raise InputError(f"line {number} of the input is not UTF-8.", "Save it as UTF-8.") from None
        yield line.removesuffix("\n")
