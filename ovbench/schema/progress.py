"""The interface through which long work tells its caller what it is doing."""


class Progress:
    """A receiver of progress that shows nothing. The command line passes a subclass that writes to stderr."""

    def note(self, text: str) -> None:
        """Show something that the user should still see when the work is over."""

    def status(self, text: str, done: float | None = None, total: float | None = None) -> None:
        """Show what is happening now. `done` of `total`, in any unit, says how far it has come."""
