"""How long work tells its caller what it is doing."""


class Progress:
    """Says nothing. The command line passes a subclass that writes to stderr."""

    def note(self, text: str) -> None:
        """Something that the user should still see when the work is over."""

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """What is happening now; with `done` of `total`, in any unit, how far it has come."""
