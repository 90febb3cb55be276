"""Import what the exporter needs, and then run it in a fork for each connection. See __init__.py."""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import threading

PRELOADED = (
    "ovbench.models.exporter.child",
    "optimum.exporters.openvino.model_configs",
    "optimum.intel.openvino",
    "ovbench.models.exporter.compress",
    "openvino.frontend.pytorch.ts_decoder",
    "openvino_tokenizers",
    "openvino_genai",
)


def serve(listener):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.environ["HF_HUB_OFFLINE"] = "1"
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        # Not before the first export, which many runs of the tests never make.
        for module in PRELOADED:
            importlib.import_module(module)
        gc.freeze()
        if os.fork() == 0:
            export(connection)
            os._exit(0)
        connection.close()


def export(connection):
    """Take the place of the process at the other end of the connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    request = json.loads(connection.makefile("rb").readline())
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    tempfile.tempdir = None
    sys.argv[1:] = [request["job"]]
    threading.Thread(target=end_with, args=(connection,), daemon=True).start()
    sys.modules["ovbench.models.exporter.child"].main()


def end_with(connection):
    connection.recv(1)
    os._exit(1)


if __name__ == "__main__":
    if os.fork() == 0:
        serve(socket.socket(fileno=int(sys.argv[1])))
