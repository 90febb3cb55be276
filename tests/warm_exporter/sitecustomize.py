"""In a process that would import the exporter, hand the work to the server. See __init__.py."""

import os
import sys

_EXPORTER = "ovbench.models.exporter.child"
_MODULES = {
    _EXPORTER,
    "ovbench.models.exporter.tokenizer",
    "ovbench.features.estimate.sizes",
    "optimum.commands.optimum_cli",
}


def _can_be_served(module):
    # An overlay comes before this folder, and needs imports of its own.
    has_overlay = not os.environ["PYTHONPATH"].startswith(os.path.dirname(__file__))  # noqa: PTH120
    # The server has imported the Hub's library offline. Only an export may have to download.
    may_download = module == _EXPORTER and os.environ.get("HF_HUB_OFFLINE") != "1"
    return "OVBENCH_TEST_EXPORTER" in os.environ and not has_overlay and not may_download


def _hand_over(words):
    """Have the server run a module with its arguments, and return the exit status."""
    import json
    import socket

    request = {"words": words, "environment": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["OVBENCH_TEST_EXPORTER"])
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        return 0 if server.recv(1) else 1


for position, word in enumerate(sys.orig_argv):
    if word in _MODULES and _can_be_served(word):
        os._exit(_hand_over(sys.orig_argv[position:]))
