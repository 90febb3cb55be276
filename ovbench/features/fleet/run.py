"""The coordinator of a sweep on a fleet: give each idle host its next job, and store what comes back.

A host's first job is a survey of what it is and can run. Each later one measures a "share", which is a part
of the sweep's cases, or all of them without --share. Identical hosts form a "group", which has to measure
each share once. Without --share, every host is a group of its own, under its own name.
"""

import asyncio
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, NoReturn

from distributed import Client
from pydantic import Field

from ovbench.features.fleet.agent import Survey
from ovbench.features.fleet.cluster import Member, connected, members
from ovbench.features.fleet.endpoint import Endpoint
from ovbench.features.fleet.findings import host_failed, hosts_lost, merged_across_hosts
from ovbench.features.fleet.job import Job
from ovbench.features.fleet.link import HostError, Link
from ovbench.features.fleet.packing import pack
from ovbench.features.fleet.recorder import FleetRecorder
from ovbench.features.fleet.release import own_release
from ovbench.features.fleet.shares import EVERYTHING, checked_axes
from ovbench.report.results import Results, read_results
from ovbench.runner.run import RunRequest, folder_name, mark_interrupted
from ovbench.schema.base import Frozen
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.plan import Count, Name, Seconds, Swept
from ovbench.schema.progress import Progress
from ovbench.schema.record import RunRecord
from ovbench.schema.text import counted, listed, shell_line
from ovbench.schema.trial import Trial
from ovbench.store.writer import claim_folder

_POLL_S = 0.5


class FleetPlan(Frozen):
    """The settings of a sweep that concern its fleet. A field has the name of its command-line option."""

    hosts: Count = 1
    """The sweep starts once so many hosts have joined."""
    wait: Seconds = 60.0
    """How long to wait for those hosts, and for a lost one to come back."""
    share: Annotated[Swept[Name], Field(max_length=20)] = ()
    """The axes by whose values identical hosts divide the cases."""


def execute_on_fleet(request: RunRequest, endpoint: Endpoint, fleet_plan: FleetPlan) -> Results:
    """Run a sweep on the hosts that have joined the scheduler at `endpoint`, and read back its results."""
    plan = request.plan
    shared_by = checked_axes(fleet_plan.share, plan)
    job = pack(plan, shared_by, request.runtime, request.progress)
    with claim_folder(request.out, folder_name(plan), resume=request.resume) as writer:
        earlier = writer.reopen() if request.resume else None
        recorder = FleetRecorder(job, writer, earlier, request.command)
        coordinator = _Coordinator(job, recorder, fleet_plan, request.progress)
        try:
            asyncio.run(coordinator.run(endpoint))
        except BaseException as stop:
            if recorder.started and writer.record.status == "running":
                mark_interrupted(writer, stop)
            raise
    return read_results(writer.folder)


@dataclass
class _Host:
    """What the coordinator knows of a host that is present."""

    member: Member
    group: str | None = None
    """Its group, or None until it has been surveyed."""
    task: asyncio.Task[None] | None = None
    """The job that it is running, or None if it is idle."""
    share: str | None = None
    """The share of that job, or None if it is idle or being surveyed."""
    has_failed_survey: bool = False
    failed_shares: set[str] = field(default_factory=set)
    status: str = "starting, or waiting for its turn"
    done: float = 0.0
    """The fraction of its share that it has measured."""


class _Attempt(NamedTuple):
    host_name: str
    share: str | None
    """The share that the host was to measure, or None for its survey."""


class _Coordinator:
    def __init__(self, job: Job, recorder: FleetRecorder, fleet_plan: FleetPlan, progress: Progress) -> None:
        self._job = job
        self._recorder = recorder
        self._fleet_plan = fleet_plan
        self._progress = progress
        self._hosts: dict[Member, _Host] = {}
        self._errors: dict[_Attempt, OvbenchError] = {}
        self._lost_names: set[str] = set()
        """The hosts that have left in the middle of a job."""
        self._wait_until = time.monotonic() + fleet_plan.wait

    async def run(self, endpoint: Endpoint) -> None:
        """Wait for the hosts, keep them busy until nothing more can be done, and store how it ended."""
        release = own_release()
        async with connected(endpoint, release) as client:
            await self._wait_for_hosts(client, endpoint)
            link = Link(client, release)
            try:
                while await self._step(client, link):
                    self._show_progress()
            finally:
                for task in self._running_tasks():
                    task.cancel()
        self._conclude()

    async def _wait_for_hosts(self, client: Client, endpoint: Endpoint) -> None:
        wanted = self._fleet_plan.hosts
        while True:
            joined = len(await members(client))
            if joined >= wanted:
                return
            if time.monotonic() > self._wait_until:
                raise InputError(
                    f"{joined} of {counted(wanted, 'host')} joined in {self._fleet_plan.wait:g} s.",
                    f"On each, run: ovbench fleet join {shell_line(endpoint.as_typed)}",
                )
            self._progress.status(f"waiting for hosts: {joined} of {wanted} have joined")
            await asyncio.sleep(_POLL_S)

    async def _step(self, client: Client, link: Link) -> bool:
        """Give each idle host its next job, and wait a moment. Return False if the sweep is over."""
        self._update_hosts(await members(client))
        self._collect_finished_jobs()
        self._start_jobs(link)
        if running := self._running_tasks():
            await asyncio.wait(running, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
            return True
        if self._orphaned_groups() and time.monotonic() < self._wait_until:
            await asyncio.sleep(_POLL_S)
            return True
        return False

    def _running_tasks(self) -> list[asyncio.Task[None]]:
        return [host.task for host in self._hosts.values() if host.task]

    def _update_hosts(self, present: Sequence[Member]) -> None:
        """Drop the hosts that have left, and take in those that have joined."""
        for member in self._hosts.keys() - set(present):
            host = self._hosts.pop(member)
            if host.task and host.task.done():
                host.task.result()  # Raises what the job raised.
            elif host.task:
                host.task.cancel()
                self._lost_names.add(member.name)
                self._wait_until = time.monotonic() + self._fleet_plan.wait
            self._progress.note(f"{member.name} has left")

        new_members = set(present) - self._hosts.keys()
        for member in sorted(new_members, key=lambda member: member.name):
            self._hosts[member] = _Host(member)
            self._recorder.expect(member.name)
            self._progress.note(f"{member.name} takes part")

    def _collect_finished_jobs(self) -> None:
        for host in self._hosts.values():
            if host.task and host.task.done():
                task = host.task
                host.task = None
                host.share = None
                task.result()  # Raises what the job raised.

    def _start_jobs(self, link: Link) -> None:
        for host in self._hosts.values():
            if host.task or host.has_failed_survey:
                continue
            host.share = self._next_share(host)
            needs_survey = host.group is None
            if needs_survey or host.share is not None:
                host.task = asyncio.create_task(self._run_job(host, link))

    def _next_share(self, host: _Host) -> str | None:
        """Choose an unfinished share of the host's group that no other host is measuring, or return None.

        A share that this host has begun comes first. A share that another host has begun is left to that
        host, unless it has left or failed at it.
        """
        usable_hosts = [other for other in self._hosts.values() if not other.has_failed_survey]
        others = [other for other in usable_hosts if other is not host]
        taken = {(other.group, other.share) for other in others}
        free_shares = []
        for group, share in self._recorder.unfinished():
            if group != host.group or share in host.failed_shares or (group, share) in taken:
                continue
            begun_by = self._recorder.begun_by(group, share)
            if host.member.name in begun_by:
                return share
            owners = [other for other in others if other.member.name in begun_by]
            can_owner_go_on = any(share not in owner.failed_shares for owner in owners)
            if not can_owner_go_on:
                free_shares.append(share)
        return free_shares[0] if free_shares else None

    async def _run_job(self, host: _Host, link: Link) -> None:
        """Send a host the files that it lacks, and have it measure `host.share`, or else survey it.

        A failure of the host is noted, and does not end the sweep. Neither does the InputError by which the
        recorder refuses a host whose hardware or versions have changed since it began.
        """
        name = host.member.name
        share = host.share
        listener = functools.partial(self._on_message, host)
        self._errors.pop(_Attempt(name, share), None)
        earlier = None if share is None else self._recorder.earlier(name, share)
        distinct_uploads = {upload.bundle.id: upload for upload in self._job.uploads}
        try:
            for upload in distinct_uploads.values():
                await link.supply(host.member, upload, listener)
            job = self._job.model_copy(update={"share": share, "earlier": earlier})
            result = await link.run_job(host.member, job, listener)
            if share is None:
                host.group = self._recorder.accept_host(name, Survey.model_validate(result))
        except HostError as failure:
            self._note_failure(host, share, failure.error)
        except InputError as error:
            self._note_failure(host, share, error)
        host.status = ""
        host.done = 0.0

    def _note_failure(self, host: _Host, share: str | None, error: OvbenchError) -> None:
        self._errors[_Attempt(host.member.name, share)] = error
        if share is None:
            host.has_failed_survey = True
        else:
            host.failed_shares.add(share)
        self._progress.note(f"{host.member.name} failed: {error.cause}")

    def _on_message(self, host: _Host, kind: str, content: Any) -> None:
        """Store or show a message that a host has sent in the course of a job."""
        if kind == "trial":
            self._recorder.take_trial(Trial.model_validate(content))
        elif kind == "record":
            assert host.group is not None
            assert host.share is not None
            record = RunRecord.model_validate(content)
            self._recorder.take_record(host.member.name, host.group, host.share, record)
        elif kind == "status":
            host.status = content
        elif kind == "done":
            host.status = ""
            host.done = content
        else:
            self._progress.note(f"{host.member.name}: {content}")

    def _orphaned_groups(self) -> set[str]:
        """Find the groups that have unfinished work and no host."""
        # A host whose survey failed has no group. Without --share, its name would have been its group.
        present = {host.group or host.member.name for host in self._hosts.values()}
        unfinished = {group for group, _ in self._recorder.unfinished()}
        return unfinished - present

    def _show_progress(self) -> None:
        """Show the hosts at work and the status of the one that lags most, or else for whom we wait."""
        busy = [host for host in self._hosts.values() if host.task]
        if not busy:
            self._show_waiting()
            return
        recorder = self._recorder
        text = f"{counted(len(busy), 'host')} at work, {counted(recorder.trial_count, 'trial')} stored"
        slowest = min(busy, key=lambda host: host.done)
        if slowest.status:
            text += f"; {slowest.member.name}: {slowest.status}"

        unfinished = recorder.unfinished()
        finished_shares = recorder.share_count - len(unfinished)
        partial_shares = sum(host.done for host in busy if (host.group, host.share) in unfinished)
        self._progress.status(text, finished_shares + partial_shares, recorder.share_count)

    def _show_waiting(self) -> None:
        left_s = max(0, self._wait_until - time.monotonic())
        orphaned = self._orphaned_groups()
        # With --share, the name of a group is a hash, and any of its hosts will do.
        awaited = "a host"
        if orphaned and not self._job.shared_by:
            awaited = listed(sorted(orphaned))
        self._progress.status(f"waiting {left_s:.0f} s for {awaited} to come back")

    def _conclude(self) -> None:
        """Store the sweep's final status, with findings for the hosts that failed or left."""
        if not self._recorder.started:
            self._raise_why_nothing_ran()
        findings = self._failure_findings()
        orphaned = self._orphaned_groups()
        if self._job.shared_by:
            gone_names = self._lost_names - {member.name for member in self._hosts}
            if orphaned or gone_names:
                findings.append(hosts_lost(gone_names, leaves_work=bool(orphaned)))
        elif orphaned:
            findings.append(hosts_lost(orphaned, leaves_work=True))
        self._recorder.close(findings, hosts_missing=bool(orphaned))

    def _raise_why_nothing_ran(self) -> NoReturn:
        if self._errors:
            attempt = min(self._errors, key=lambda attempt: attempt.host_name)
            error = self._errors[attempt]
            raise type(error)(f"on {attempt.host_name}: {error.cause}", error.fix)
        reasons = list(merged_across_hosts(self._recorder.skipped.items()))
        if reasons:
            raise InputError(f"no host can run a case. {reasons[0].message}", reasons[0].remedy)
        raise OvbenchError("every host left before it had measured anything.", "Join them again.")

    def _failure_findings(self) -> list[Finding]:
        unfinished_shares = {share for _, share in self._recorder.unfinished()}
        findings_by_host = []
        for attempt, error in self._errors.items():
            # Another host can take over a share, but not a survey.
            leaves_work = attempt.share is None or attempt.share in unfinished_shares
            finding = host_failed(attempt.share or EVERYTHING, error, leaves_work=leaves_work)
            findings_by_host.append((attempt.host_name, [finding]))
        return list(merged_across_hosts(findings_by_host))
