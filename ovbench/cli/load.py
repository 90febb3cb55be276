"""ovbench load"""


def load() -> int:
    """Not built."""
    raise NotImplementedError
