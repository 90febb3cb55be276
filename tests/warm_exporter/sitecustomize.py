"""In the exporter's process, hand the work to the server and wait for it. See __init__.py."""

import os
import sys

# An overlay comes before this folder, and needs imports of its own.
_has_overlay = not os.environ["PYTHONPATH"].startswith(os.path.dirname(__file__))  # noqa: PTH120
# The Hub's library reads this when it is imported, and the server has it set.
_is_offline = os.environ.get("HF_HUB_OFFLINE") == "1"
_address = os.environ.get("OVBENCH_TEST_EXPORTER")

if "ovbench.models.exporter.child" in sys.orig_argv and _address and _is_offline and not _has_overlay:
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(_address)
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        request = {"job": sys.orig_argv[-1], "environment": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
        server.sendall(json.dumps(request).encode() + b"\n")
        # The fork holds the connection until it ends. The exporter's outcome is in its messages.
        server.recv(1)
    os._exit(0)
