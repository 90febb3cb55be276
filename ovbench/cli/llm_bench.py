"""ovbench llm-bench"""


def llm_bench() -> int:
    """Not built."""
    raise NotImplementedError
