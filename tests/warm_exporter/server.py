"""Import what the exporter needs, and then run a module in a fork for each connection. See __init__.py."""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback

PRELOADED = (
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
            try:
                run_module(connection)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        connection.close()


def run_module(connection):
    """Take the place of the process at the other end of the connection, and send it a byte on success."""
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
    sys.argv[:] = request["words"]
    threading.Thread(target=end_with, args=(connection,), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    connection.sendall(b"0")


def end_with(connection):
    connection.recv(1)
    os._exit(1)


if __name__ == "__main__":
    if os.fork() == 0:
        serve(socket.socket(fileno=int(sys.argv[1])))
