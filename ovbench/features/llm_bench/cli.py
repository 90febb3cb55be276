"""The command `ovbench llm-bench`. It hands its words to argparse, as llm_bench does."""

from typing import Annotated

from cyclopts import Parameter

from ovbench.features.llm_bench.flags import parse_flags


def llm_bench(*words: Annotated[str, Parameter(name="FLAG")]) -> int:
    """Run with the flags of llm_bench, and write its reports."""
    flags = parse_flags(words)
    if flags is None:  # The help was printed.
        return 0
    from ovbench.worker.launch import launched_ahead

    # The worker process starts while the slow imports below are under way.
    with launched_ahead([flags.model]):
        from ovbench.features.llm_bench.run import execute_flags

        return execute_flags(flags, words=words)
