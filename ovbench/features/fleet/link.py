"""The coordinator's end of the connection to a fleet's hosts: send them files and jobs, and hear the answers.

Each request is a Dask task on one host. The task publishes its answers as Dask events, each a JSON line with
one key, and ends with a "result" or an "error". `worker.py` has the host's end. The coordinator is the
command that runs the sweep. An upload is a set of files, and its `bundle` has their sizes and hashes.
"""

import asyncio
import json
import uuid
from collections.abc import Callable
from typing import Any

from distributed import Client, Future

from ovbench.features.fleet import worker
from ovbench.features.fleet.cluster import Member
from ovbench.features.fleet.job import Job, Upload
from ovbench.models.disk import size_text
from ovbench.schema.errors import OvbenchError, unpack_error

_PIECE_BYTES = 8 * 2**20
_SEND_ATTEMPTS = 2
_TASK_CHECK_INTERVAL_S = 1

Listener = Callable[[str, Any], None]
"""A function that takes the kind and the content of each message that comes before the result."""


class HostError(Exception):
    """One host could not do what it was asked. The others go on."""

    def __init__(self, error: OvbenchError) -> None:
        self.error = error


class Link:
    """The requests of one sweep. `release` has the coordinator's versions, which each host checks."""

    def __init__(self, client: Client, release: dict[str, str]) -> None:
        self._client = client
        self._release_json = json.dumps(release)
        self._topic = f"ovbench-{uuid.uuid4().hex}"
        self._inboxes: dict[str, asyncio.Queue[str]] = {}
        """The lines that have come for each running task, by its key."""

    async def run_job(self, member: Member, job: Job, listener: Listener) -> Any:
        """Have a host carry out a job, and return its result."""
        job = job.model_copy(update={"host_name": member.name})
        action = worker.measure
        if job.share is None:
            # This only surveys the host, which needs no pictures or recordings.
            action = worker.run_job
            job = job.model_copy(update={"media": ()})
        return await self._call(member, listener, action, self._release_json, job.model_dump_json())

    async def supply(self, member: Member, upload: Upload, listener: Listener) -> None:
        """Send the host what it lacks of an upload. Raise HostError if its hash checks keep failing."""
        bundle_json = upload.bundle.model_dump_json()
        sent_bytes = 0
        attempts = 0
        # The host answers with the files that it lacks, and how many bytes of each it has.
        while wanted := await self._call(member, listener, worker.offer, bundle_json):
            if attempts == _SEND_ATTEMPTS:
                cause = f"{upload.title} does not arrive as it was when the sweep began."
                fix = "Leave its files alone while the sweep runs, and check that host's disk."
                raise HostError(OvbenchError(cause, fix))
            attempts += 1
            for name, file in upload.bundle.files.items():
                if name not in wanted:
                    continue
                for offset in range(wanted[name], file.size_bytes, _PIECE_BYTES):
                    listener("status", f"receiving {upload.title}, {size_text(sent_bytes)} so far")
                    piece = await asyncio.to_thread(_read_piece, upload, name, offset)
                    await self._call(member, listener, worker.deliver, bundle_json, name, offset, piece)
                    sent_bytes += len(piece)
        if sent_bytes:
            listener("note", f"received {upload.title}")

    async def _call(
        self, member: Member, listener: Listener, action: worker.Action, *arguments: object
    ) -> Any:
        """Run an action on a host, and return its result. Raise HostError if it fails there."""
        key = f"ovbench-{uuid.uuid4().hex}"
        inbox: asyncio.Queue[str] = asyncio.Queue()
        self._inboxes[key] = inbox
        # Subscribe each time, since the client reconnects by itself to a scheduler that was started again.
        self._client.subscribe_topic(self._topic, self._deliver_to_inbox)
        # Only that host has this resource, so the task runs nowhere else.
        future = self._client.submit(
            worker.perform, self._topic, action, *arguments, key=key, resources={member.resource: 1}
        )
        try:
            while True:
                line = await _next_line(inbox, future)
                kind, content = json.loads(line).popitem()
                if kind == "result":
                    return content
                if kind == "error":
                    raise HostError(unpack_error(content))
                listener(kind, content)
        finally:
            # Later lines are dropped. Otherwise a trial could be stored after the host's next job was made
            # without it.
            del self._inboxes[key]
            future.release()

    def _deliver_to_inbox(self, event: tuple[float, tuple[str, str]]) -> None:
        _time, (key, line) = event
        if key in self._inboxes:
            self._inboxes[key].put_nowait(line)


async def _next_line(inbox: asyncio.Queue[str], future: Future) -> str:
    """Wait for a task's next line. Raise if Dask has lost the task or could not run it."""
    while True:
        try:
            async with asyncio.timeout(_TASK_CHECK_INTERVAL_S):
                return await inbox.get()
        except TimeoutError:
            if future.status == "cancelled":
                fix = "Check that it and the hosts still run."
                raise OvbenchError("the connection to the scheduler broke.", fix) from None
            if future.status == "error":
                exception = await future.exception()
                raise HostError(OvbenchError(f"Dask failed: {exception}")) from None


def _read_piece(upload: Upload, name: str, offset: int) -> bytes:
    """Read the piece of a file that begins at `offset`, but nothing beyond the size that was hashed."""
    remaining_bytes = upload.bundle.files[name].size_bytes - offset
    try:
        with (upload.origin / name).open("rb") as file:
            file.seek(offset)
            return file.read(min(_PIECE_BYTES, remaining_bytes))
    except OSError as error:
        raise OvbenchError(f"cannot read {error.filename}: {error.strerror}.", "Put it back.") from None
