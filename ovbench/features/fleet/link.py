"""The coordinator's calls to hosts: each is a Dask task, whose answers come back as events."""

import asyncio
import json
import uuid
from collections.abc import Callable
from typing import Any

from distributed import Client

from ovbench.features.fleet import worker
from ovbench.features.fleet.cluster import Member
from ovbench.features.fleet.job import Job, Upload
from ovbench.models.disk import size_text
from ovbench.schema.errors import OvbenchError, unpack_error

_PIECE_BYTES = 8 * 2**20
_ATTEMPTS = 2
Listener = Callable[[str, Any], None]
"""Takes the kind and content of each message that comes before the result."""


class HostError(Exception):
    """One host could not do what it was asked. The others go on."""

    def __init__(self, error: OvbenchError) -> None:
        self.error = error


class Link:
    def __init__(self, client: Client, release: dict[str, str]) -> None:
        self._client = client
        self._release = json.dumps(release)
        self._topic = f"ovbench-{uuid.uuid4().hex}"
        self._inboxes: dict[str, asyncio.Queue[str]] = {}

    async def run_job(self, member: Member, job: Job, listener: Listener) -> Any:
        text = job.model_copy(update={"host_name": member.name}).model_dump_json()
        action = worker.run_job if job.share is None else worker.measure
        return await self._call(member, listener, action, self._release, text)

    async def supply(self, member: Member, upload: Upload, listener: Listener) -> None:
        """Send what the host lacks of an upload, until it has verified all of it."""
        bundle, sent_bytes = upload.bundle.model_dump_json(), 0
        for attempts in range(_ATTEMPTS + 1):
            wanted = await self._call(member, listener, worker.offer, bundle)
            if not wanted:
                break
            if attempts == _ATTEMPTS:
                cause = f"{upload.title} does not arrive as it was when the sweep began."
                fix = "Leave its files alone while the sweep runs, and check that host's disk."
                raise HostError(OvbenchError(cause, fix))
            for name, file in upload.bundle.files.items():
                for offset in range(wanted.get(name, file.size_bytes), file.size_bytes, _PIECE_BYTES):
                    listener("status", f"receiving {upload.title}, {size_text(sent_bytes)} so far")
                    piece = await asyncio.to_thread(_read, upload, name, offset)
                    await self._call(member, listener, worker.deliver, bundle, name, offset, piece)
                    sent_bytes += len(piece)
        if sent_bytes:
            listener("note", f"received {upload.title}")

    async def _call(
        self, member: Member, listener: Listener, action: worker.Action, *arguments: object
    ) -> Any:
        key = f"ovbench-{uuid.uuid4().hex}"
        inbox = self._inboxes[key] = asyncio.Queue()
        # Each time, since the client reconnects by itself to a scheduler that was started again.
        self._client.subscribe_topic(self._topic, self._deliver_to_inbox)
        future = self._client.submit(
            worker.perform, self._topic, action, *arguments, key=key, resources={member.resource: 1}
        )
        try:
            while True:
                try:
                    async with asyncio.timeout(1):
                        line = await inbox.get()
                except TimeoutError:
                    if future.status == "cancelled":
                        fix = "Check that it and the hosts still run."
                        raise OvbenchError("the connection to the scheduler broke.", fix) from None
                    if future.status == "error":
                        raise HostError(OvbenchError(f"Dask failed: {await future.exception()}")) from None
                    continue
                ((kind, content),) = json.loads(line).items()
                if kind == "result":
                    return content
                if kind == "error":
                    raise HostError(unpack_error(content))
                listener(kind, content)
        finally:
            # What comes later is dropped, so a trial cannot be stored after the host's next job was made.
            del self._inboxes[key]
            future.release()

    def _deliver_to_inbox(self, event: tuple[float, tuple[str, str]]) -> None:
        key, line = event[1]
        if key in self._inboxes:
            self._inboxes[key].put_nowait(line)


def _read(upload: Upload, name: str, offset: int) -> bytes:
    try:
        with (upload.origin / name).open("rb") as file:
            file.seek(offset)
            return file.read(min(_PIECE_BYTES, upload.bundle.files[name].size_bytes - offset))
    except OSError as error:
        raise OvbenchError(f"cannot read {error.filename}: {error.strerror}.", "Put it back.") from None
