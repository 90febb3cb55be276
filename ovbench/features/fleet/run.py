"""The coordinator: give each idle host its next share as a Dask task, and store what comes back."""

import asyncio
import functools
import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from distributed import Client
from pydantic import Field

from ovbench.features.fleet import worker
from ovbench.features.fleet.agent import Survey
from ovbench.features.fleet.cluster import Member, connected, members
from ovbench.features.fleet.endpoint import Endpoint
from ovbench.features.fleet.job import EVERYTHING, Job, Upload, checked_axes, own_release, pack
from ovbench.features.fleet.recorder import FleetRecorder, by_hosts, host_failed, hosts_lost
from ovbench.models.disk import size_text
from ovbench.report.results import Results, read_results
from ovbench.runner.run import RunRequest, folder_name, mark_interrupted
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError, OvbenchError, unpack_error
from ovbench.schema.plan import Count, Name, Seconds, Swept
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line
from ovbench.schema.trial import Trial
from ovbench.store.writer import claim_folder

_PIECE_BYTES = 8 * 2**20
_ATTEMPTS = 2
Listener = Callable[[str, Any], None]
"""Takes the kind and content of each message that comes before the result."""
_POLL_S = 0.5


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
        action, media = (worker.run_job, ()) if job.share is None else (worker.measure, job.media)
        text = job.model_copy(update={"host_name": member.name, "media": media}).model_dump_json()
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


class FleetPlan(Frozen):
    """A field has the name of its command-line option."""

    hosts: Count = 1
    """The sweep starts once so many have joined."""
    wait: Seconds = 60.0
    """For those hosts, and for a lost one to come back."""
    share: Annotated[Swept[Name], Field(max_length=20)] = ()
    """The axes by whose values identical hosts divide the cases."""


def execute_on_fleet(request: RunRequest, endpoint: Endpoint, fleet_plan: FleetPlan) -> Results:
    plan, progress = request.plan, request.progress
    job = pack(plan, checked_axes(fleet_plan.share, plan), request.runtime, progress)
    with claim_folder(request.out, folder_name(plan), resume=request.resume) as writer:
        recorder = FleetRecorder(job, writer, writer.reopen() if request.resume else None, request.command)
        try:
            asyncio.run(_Coordinator(job, recorder, fleet_plan, progress).run(endpoint))
        except BaseException as stop:
            if recorder.started and writer.record.status == "running":
                mark_interrupted(writer, stop)
            raise
    return read_results(writer.folder)


@dataclass
class _Host:
    member: Member
    group: str | None = None
    """None until it has been surveyed."""
    work: asyncio.Task[None] | None = None
    share: str | None = None
    refused: set[str | None] = field(default_factory=set)
    """The shares that it failed at. None is the survey."""
    status: str = "starting, or waiting for its turn"
    done: float = 0.0


class _Coordinator:
    def __init__(self, job: Job, recorder: FleetRecorder, fleet_plan: FleetPlan, progress: Progress) -> None:
        self._job = job
        self._recorder = recorder
        self._plan = fleet_plan
        self._progress = progress
        self._hosts: dict[Member, _Host] = {}
        self._errors: dict[tuple[str, str | None], OvbenchError] = {}
        self._lost: set[str] = set()
        self._wait_until = time.monotonic() + fleet_plan.wait

    async def run(self, endpoint: Endpoint) -> None:
        release = own_release()
        async with connected(endpoint, release) as client:
            await self._wait_for_hosts(client, endpoint)
            link = Link(client, release)
            try:
                while await self._step(client, link):
                    self._show()
            finally:
                for host in self._hosts.values():
                    if host.work:
                        host.work.cancel()
        self._conclude()

    async def _wait_for_hosts(self, client: Client, endpoint: Endpoint) -> None:
        while (count := len(await members(client))) < self._plan.hosts:
            if time.monotonic() > self._wait_until:
                raise InputError(
                    f"{count} of {counted(self._plan.hosts, 'host')} joined in {self._plan.wait:g} s.",
                    f"On each, run: ovbench fleet join {shell_line(endpoint.as_typed)}",
                )
            self._progress.status(f"waiting for hosts: {count} of {self._plan.hosts} have joined")
            await asyncio.sleep(_POLL_S)

    async def _step(self, client: Client, link: Link) -> bool:
        """Give each idle host its next job. False once there is nothing to wait for."""
        self._update_hosts(await members(client))
        for host in self._hosts.values():
            if host.work and host.work.done():
                finished, host.work, host.share = host.work, None, None
                finished.result()
        for host in self._hosts.values():
            if host.work or None in host.refused:
                continue
            host.share = self._next_share(host)
            if host.group is None or host.share is not None:
                host.work = asyncio.create_task(self._work(host, link))
        if running := [host.work for host in self._hosts.values() if host.work]:
            await asyncio.wait(running, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
        elif self._orphaned() and time.monotonic() < self._wait_until:
            await asyncio.sleep(_POLL_S)
        else:
            return False
        return True

    def _update_hosts(self, present: Sequence[Member]) -> None:
        for member in self._hosts.keys() - set(present):
            host = self._hosts.pop(member)
            if host.work and not host.work.cancel():
                host.work.result()
            elif host.work:
                self._lost.add(member.name)
                self._wait_until = time.monotonic() + self._plan.wait
            self._progress.note(f"{member.name} has left")
        for member in sorted(set(present) - self._hosts.keys(), key=lambda member: member.name):
            self._hosts[member] = _Host(member)
            self._recorder.expect(member.name)
            self._progress.note(f"{member.name} takes part")

    def _next_share(self, host: _Host) -> str | None:
        """One that it has begun; else one that no other host is at, or could finish."""
        name, free = host.member.name, []
        others = [other for other in self._hosts.values() if other is not host and None not in other.refused]
        taken = {(other.group, other.share) for other in others}
        for group, share in self._recorder.unfinished():
            if group != host.group or share in host.refused or (group, share) in taken:
                continue
            begun_by = self._recorder.begun_by(group, share)
            if name in begun_by:
                return share
            if not any(other.member.name in begun_by and share not in other.refused for other in others):
                free.append(share)
        return next(iter(free), None)

    async def _work(self, host: _Host, link: Link) -> None:
        name, share, listener = host.member.name, host.share, functools.partial(self._on_message, host)
        self._errors.pop((name, share), None)
        earlier = None if share is None else self._recorder.earlier(name, share)
        try:
            for upload in {each.bundle.id: each for each in self._job.uploads}.values():
                await link.supply(host.member, upload, listener)
            job = self._job.model_copy(update={"share": share, "earlier": earlier})
            result = await link.run_job(host.member, job, listener)
            if share is None:
                host.group = self._recorder.accept_host(name, Survey.model_validate(result))
        except (HostError, InputError) as failure:
            error = self._errors[name, share] = failure.error if isinstance(failure, HostError) else failure
            host.refused.add(share)
            self._progress.note(f"{name} failed: {error.cause}")
        host.status, host.done = "", 0.0

    def _on_message(self, host: _Host, kind: str, content: Any) -> None:
        if kind == "trial":
            self._recorder.take_trial(Trial.model_validate(content))
        elif kind == "record":
            assert host.group is not None
            assert host.share is not None
            self._recorder.take_record(
                host.member.name, host.group, host.share, RunRecord.model_validate(content)
            )
        elif kind == "status":
            host.status = content
        elif kind == "done":
            host.status, host.done = "", content
        else:
            self._progress.note(f"{host.member.name}: {content}")

    def _orphaned(self) -> set[str]:
        """The groups with unfinished work and no host."""
        # A host that was refused has no group. Unless it shares, its name would have been one.
        present = {host.group or host.member.name for host in self._hosts.values()}
        return {group for group, _ in self._recorder.unfinished()} - present

    def _show(self) -> None:
        busy, recorder = [host for host in self._hosts.values() if host.work], self._recorder
        if not busy:
            left_s = max(0, self._wait_until - time.monotonic())
            missed = "a host" if self._job.shared_by else listed(sorted(self._orphaned())) or "a host"
            self._progress.status(f"waiting {left_s:.0f} s for {missed} to come back")
            return
        last, left = min(busy, key=lambda host: host.done), recorder.unfinished()
        partly = sum(host.done for host in busy if (host.group, host.share) in left)
        text = f"{counted(len(busy), 'host')} at work, {counted(recorder.trial_count, 'trial')} stored"
        step = f"; {last.member.name}: {last.status}" if last.status else ""
        self._progress.status(text + step, recorder.share_count - len(left) + partly, recorder.share_count)

    def _conclude(self) -> None:
        recorder, orphaned = self._recorder, self._orphaned()
        if not recorder.started:
            for (name, _), error in sorted(self._errors.items(), key=lambda item: item[0][0]):
                raise type(error)(f"on {name}: {error.cause}", error.fix)
            for finding in by_hosts(recorder.skipped.items()):
                raise InputError(f"no host can run a case. {finding.message}", finding.remedy)
            raise OvbenchError("every host left before it had measured anything.", "Join them again.")
        left = {None, *(share for _, share in recorder.unfinished())}
        failed = [
            (name, [host_failed(share or EVERYTHING, error, missed=share in left)])
            for (name, share), error in self._errors.items()
        ]
        findings = list(by_hosts(failed))
        gone = self._lost - {member.name for member in self._hosts}
        if orphaned or (gone and self._job.shared_by):
            findings.append(hosts_lost(gone if self._job.shared_by else orphaned, missed=bool(orphaned)))
        recorder.close(findings, hosts_missing=bool(orphaned))
