"""The coordinator's calls to hosts."""

import asyncio
import json
import uuid
from collections.abc import Callable
from typing import Any

from distributed import Client, Future

from ovbench.features.fleet import worker as tasks
from ovbench.features.fleet.cluster import Member
from ovbench.features.fleet.job import Job, Parcel
from ovbench.models.disk import size_text
from ovbench.schema.errors import OvbenchError, unpack_error

PIECE_BYTES = 8 * 2**20
_SENDINGS = 2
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

    async def carry_out(self, member: Member, job: Job, listener: Listener) -> Any:
        text = job.model_copy(update={"host_name": member.name}).model_dump_json()
        action = tasks.carry_out if job.share is None else tasks.measure
        return await self._call(member, listener, action, self._release, text)

    async def supply(self, member: Member, parcel: Parcel, listener: Listener) -> None:
        """Send what the host lacks of a parcel, until it has verified all of it."""
        bundle, sent_bytes = parcel.bundle.model_dump_json(), 0
        for sendings in range(_SENDINGS + 1):
            wanted = await self._call(member, listener, tasks.offer, bundle)
            if not wanted:
                break
            if sendings == _SENDINGS:
                cause = f"{parcel.title} does not arrive as it was when the sweep began."
                fix = "Leave its files alone while the sweep runs, and check that host's disk."
                raise HostError(OvbenchError(cause, fix))
            for name, file in parcel.bundle.files.items():
                for offset in range(wanted.get(name, file.size_bytes), file.size_bytes, PIECE_BYTES):
                    listener("status", f"receiving {parcel.title}, {size_text(sent_bytes)} so far")
                    piece = await asyncio.to_thread(_read, parcel, name, offset)
                    await self._call(member, listener, tasks.deliver, bundle, name, offset, piece)
                    sent_bytes += len(piece)
        if sent_bytes:
            listener("note", f"received {parcel.title}")

    async def _call(
        self, member: Member, listener: Listener, action: tasks.Action, *arguments: object
    ) -> Any:
        key = f"ovbench-{uuid.uuid4().hex}"
        inbox = self._inboxes[key] = asyncio.Queue()
        # Each time, since the client reconnects by itself to a scheduler that was started again.
        self._client.subscribe_topic(self._topic, self._sort)
        future = self._client.submit(
            tasks.perform, self._topic, action, *arguments, key=key, resources={member.ticket: 1}
        )
        try:
            while True:
                try:
                    async with asyncio.timeout(1):
                        line = await inbox.get()
                except TimeoutError:
                    await _require_alive(future)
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

    def _sort(self, event: tuple[float, tuple[str, str]]) -> None:
        key, line = event[1]
        if key in self._inboxes:
            self._inboxes[key].put_nowait(line)


async def _require_alive(future: Future) -> None:
    if future.status == "cancelled":
        raise OvbenchError("the connection to the scheduler broke.", "Check that it and the hosts still run.")
    if future.status == "error":
        raise HostError(OvbenchError(f"Dask failed: {await future.exception()}"))


def _read(parcel: Parcel, name: str, offset: int) -> bytes:
    try:
        with (parcel.folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(min(PIECE_BYTES, parcel.bundle.files[name].size_bytes - offset))
    except OSError as error:
        raise OvbenchError(f"cannot read {error.filename}: {error.strerror}.", "Put it back.") from None
