"""ovbench quality"""


def quality() -> int:
    """Not built."""
    raise NotImplementedError
