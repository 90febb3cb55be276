"""The command as it was typed, for the result that it leaves."""

from contextvars import ContextVar

command_line: ContextVar[tuple[str, ...]] = ContextVar("command_line")
