"""A worker in a thread. It speaks the real messages to the real supervisor, and starts at once."""

import contextlib
import os
import tempfile
import threading
import time

from ovbench.worker.child import serve
from ovbench.worker.launch import Launched


class WorkerThread:
    """As much of a Popen as the supervisor uses. Closing its stdin is what ends it."""

    def __init__(self, runtime):
        (incoming, requests), (answers, replies) = os.pipe(), os.pipe()
        self.stdin, self.stdout, self.returncode = os.fdopen(requests, "wb"), os.fdopen(answers, "rb"), 0
        pipes = os.fdopen(incoming, "rb"), os.fdopen(replies, "wb", buffering=0)
        threading.Thread(target=self._serve, args=(runtime, *pipes), daemon=True).start()

    def _serve(self, runtime, incoming, replies):
        with replies, contextlib.suppress(OSError):
            try:
                serve(runtime, time.time() - 0.5, incoming, replies, incoming.close)
            except SystemExit as crash:
                self.returncode = crash.code

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        return self.returncode


def launch_in_process(runtime):
    return Launched(WorkerThread(runtime), tempfile.TemporaryFile())


def crash(code):
    """Ends a worker without a reply, whether it is a process or a thread."""
    if threading.current_thread() is threading.main_thread():
        os._exit(code)
    raise SystemExit(code)
