"""A child process whose memory is capped, and what it is asked to do."""

import contextlib
import multiprocessing
import os
import sys

CAP_BYTES = 2**30
_HUNG_AFTER_S = 120


@contextlib.contextmanager
def capped_child():
    """Yields a function that calls another in the child. Only Linux enforces the cap."""
    with multiprocessing.get_context("spawn").Pool(1, _cap) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(_HUNG_AFTER_S)


def _cap():
    # Each thread of NumPy's reserves address space, and there is one for each core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))


def command(*words):
    """The exit code and what it said."""
    import io

    from ovbench.cli.main import main

    with contextlib.redirect_stderr(io.StringIO()) as said:
        return main(list(map(str, words))), said.getvalue()


def ask_server(url, max_new_tokens):
    from tests.features.servers.asking import ask, backend_at

    ask(backend_at(url), max_new_tokens=max_new_tokens)
