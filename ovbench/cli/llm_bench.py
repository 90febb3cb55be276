"""ovbench llm-bench"""


def llm_bench(*words: str) -> int:
    """Not built."""
    raise NotImplementedError
