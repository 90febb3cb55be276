"""Read the messages and /commands of `ovbench chat`, and show each answer with its figures."""

import codecs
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
_MOST_DIGITS_OF_A_COUNT = 9


class ChatLoop:
    """The dialogue with the user, on a terminal or through a pipe.

    With `to_stderr`, all of it is printed there, which leaves stdout free for --json.
    """

    def __init__(self, chat: Chat, *, to_stderr: bool) -> None:
        self._chat = chat
        self._to_stderr = to_stderr
        self._print = functools.partial(print_text, stderr=to_stderr)
        self._is_interactive = sys.stdin.isatty()
        # Each function gets the text that follows the command's name.
        self._commands: dict[str, Callable[[str], None]] = {
            "/reset": self._reset,
            "/system": self._set_or_show_system_prompt,
            "/drop": self._drop_turns,
            "/limit": self._set_or_show_limit,
            "/stats": self._show_stats,
            "/help": lambda _: self._print(_HELP),
        }

    def run(self) -> None:
        """Answer line after line, until /quit or the end of the input."""
        record = self._chat.recorder.writer.record
        findings = [model_finding.finding for model_finding in record.model_findings]
        show_findings(findings, stderr=self._to_stderr)
        if self._is_interactive:
            case = self._chat.case
            self._print(f"{case.label} on {case.device}. /help lists the commands.", style="dim")
        lines = _typed_lines() if self._is_interactive else _piped_lines()
        for line in lines:
            first_word, _, argument = line.strip().partition(" ")
            if first_word in ("/quit", "/exit"):
                return
            if first_word.startswith("//"):
                self._send(line.replace("//", "/", 1))
            elif first_word.startswith("/") and first_word[1:].isalpha():
                self._run_command(first_word, argument.strip())
            elif first_word:
                self._send(line)

    def _run_command(self, name: str, argument: str) -> None:
        """Run a /command. An error is printed, and the chat goes on."""
        try:
            if name not in self._commands:
                raise InputError(f"there is no command {name}.", "/help lists them.")
            self._commands[name](argument)
        except OvbenchError as error:
            print_text(f"error: {error}", stderr=True)

    def _send(self, question: str) -> None:
        """Send a message, and print the answer as it comes and then its figures, or else the error."""
        if not self._is_interactive:
            self._print(f"> {question}", style="bold")
        try:
            with self._answer_printer() as on_text:
                row = self._chat.ask(question, on_text)
        except OvbenchError as error:
            self._report_failed_turn(question, error)
        else:
            self._print(f"\n{_figures_line(row, self._chat.context_limit)}\n", style="dim")

    def _report_failed_turn(self, question: str, error: OvbenchError) -> None:
        """Print why a turn failed. An InputError is a message that was refused before it was sent."""
        if isinstance(error, InputError) and not self._is_interactive:
            # With piped input nobody can send it again, so the result has to show that it went unanswered.
            self._chat.record_failure(question, error)
        if isinstance(error, TooLongError):
            error = InputError(error.cause, _FULL_CONTEXT_CHOICES)
        elif not isinstance(error, InputError):
            # This ends the line of an answer that broke off.
            self._print("")
            error = OvbenchError(error.cause, "The conversation is kept, without this turn.")
        print_text(f"error: {error}", stderr=True)

    @contextlib.contextmanager
    def _answer_printer(self) -> Iterator[Callable[[str], None]]:
        """Provide a function that prints each piece of an answer, and handle Ctrl-C meanwhile.

        On a terminal the first Ctrl-C stops the answer at its next piece, and a second one ends the chat.
        With piped input, the first one ends the chat.
        """
        stream = sys.stderr if self._to_stderr else sys.stdout
        interrupt_count = 0

        def on_interrupt(*_: object) -> None:
            nonlocal interrupt_count
            interrupt_count += 1
            if interrupt_count > 1 or not self._is_interactive:
                raise KeyboardInterrupt

        def on_text(piece: str) -> None:
            if interrupt_count:
                self._chat.cancel()
            print(printable(piece), end="", file=stream, flush=True)

        previous_handler = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield on_text
        finally:
            signal.signal(signal.SIGINT, previous_handler)

    def _reset(self, _: str) -> None:
        self._chat.reset()
        self._print("The conversation is forgotten.")

    def _set_or_show_system_prompt(self, text: str) -> None:
        if text == "none":
            self._chat.set_system(None)
        elif text:
            self._chat.set_system(text)
        system_prompt = self._chat.system or "(none of yours; the template may add one)"
        self._print(f"System prompt: {system_prompt}")

    def _drop_turns(self, argument: str) -> None:
        wanted = _parse_count(argument) if argument else 1
        dropped = self._chat.drop_oldest(wanted)
        self._print(f"Forgot the oldest {counted(dropped, 'turn')}.")

    def _set_or_show_limit(self, argument: str) -> None:
        if argument:
            self._chat.set_limit(_parse_count(argument))
        self._print(f"Answers may have {counted(self._chat.max_new_tokens, 'token')}.")

    def _show_stats(self, _: str) -> None:
        rows = build_rows(self._chat.recorder.stored)
        if not rows:
            self._print("There has been no turn yet.")
            return
        show_table(timing_table(rows), stderr=self._to_stderr)
        show_paragraph(" ".join(method_notes(rows)), style="dim", stderr=self._to_stderr)


def _figures_line(row: SpeedRow, context_limit: int | None) -> str:
    """Word the figures of one turn: its lengths, its speeds, why it ended, and how full the context is."""
    cache_state = row["cache"] or "cache unknown"
    parts = [
        f"{_figure(row, 'input_tokens')} in, {_figure(row, 'output_tokens')} out",
        f"first token {_figure(row, 'ttft_ms')} ms ({cache_state})",
        *_thought_parts(row),
        f"{_figure(row, 'decode_tok_s')} tok/s",
    ]
    if row["finish_reason"] == "repetition":
        parts.append("cut for repeating")
    elif row["finish_reason"]:
        parts.append(row["finish_reason"])
    used_tokens = row["input_tokens"] + row["output_tokens"]
    if context_limit:
        parts.append(f"context {used_tokens:,} of {context_limit:,}")
    else:
        parts.append(f"context {used_tokens:,}")
    if row["loop_period"]:
        parts.append(f"LOOPS every {counted(row['loop_period'], row.repetition_unit)}")
    return f"[{' | '.join(parts)}]"


def _thought_parts(row: SpeedRow) -> list[str]:
    """Word what came of a reasoning model's thought. The list is empty where there was none."""
    if not row["thinking_tokens"]:
        return []
    thought = f"{_figure(row, 'thinking_tokens')} tokens of thought"
    if not row.shown.outputs[0].is_only_thought:
        return [f"answer after {_figure(row, 'first_answer_ms')} ms and {thought}"]
    if row["finish_reason"] == "length":
        return ["NO ANSWER: the limit ended the thought, /limit N allows more"]
    return [f"no answer after {thought}"]


def _figure(row: SpeedRow, key: str) -> str:
    """Format one figure of the row, with ~ before it if it is an estimate."""
    text = metric_of(key).show(row[key])
    return f"~{text}" if key in row["estimates"] else text


def _parse_count(text: str) -> int:
    is_number = text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS_OF_A_COUNT
    if not is_number or int(text) == 0:
        raise InputError(f'"{excerpt(text)}" is not a count.', "Give a whole number above 0.")
    return int(text)


def _typed_lines() -> Iterator[str]:
    """Yield the lines that are typed at a prompt. Ctrl-C drops the current line, and Ctrl-D ends them."""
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
    """Yield the lines of stdin as they come, so that a program can answer what the model said.

    They are UTF-8, or UTF-16 with a byte order mark.
    """
    assert isinstance(sys.stdin, io.TextIOWrapper)
    first_bytes = sys.stdin.buffer.peek(2)[:2]
    is_utf16 = first_bytes in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    for number, line in enumerate(sys.stdin, start=1):
        try:
            # An invalid byte was read as a lone surrogate, which cannot be encoded.
            line.encode()
        except UnicodeEncodeError:
            raise InputError(f"line {number} of the input is not UTF-8.", "Save it as UTF-8.") from None
        yield line.removesuffix("\n")
