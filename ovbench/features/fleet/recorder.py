"""Keep track of what a fleet has to measure and which host has done what, and store it as one result.

The sweep's cases are divided into "shares", or are all one share. Identical hosts form a "group", which has
to measure each share once. An `Assignment` is one share on one host. Each host sends a record of its own for
its assignment, as if it were a local run, and those are merged here.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ovbench.features.fleet.agent import Survey
from ovbench.features.fleet.findings import host_differences, merged_across_hosts
from ovbench.features.fleet.job import Job
from ovbench.features.fleet.shares import EVERYTHING, group_of
from ovbench.runner.resume import check_same_setup, resumed_record
from ovbench.runner.schedule import first_schedule
from ovbench.schema.errors import InputError
from ovbench.schema.finding import Finding
from ovbench.schema.record import Assignment, CaseFinding, Fleet, RunRecord, Schedule, Status, Stored
from ovbench.schema.trial import TIMED_PHASES, Trial
from ovbench.store.writer import Writer, timestamp

_FINISHED = ("complete", "failed")


class _AssignmentKey(NamedTuple):
    host_name: str
    share: str


class FleetRecorder:
    """The one record and the trials of a fleet's sweep.

    Nothing is written before a host has accepted the plan, so a refused one leaves no folder.
    """

    def __init__(
        self, job: Job, writer: Writer, earlier: Stored | None, command: Sequence[str] | None
    ) -> None:
        self._writer = writer
        self._shared_by = job.shared_by
        self._request = job.request
        self._record = _first_record(job, command)
        self._shares_by_group: dict[str, tuple[str, ...]] = {}
        self._assignments: dict[_AssignmentKey, Assignment] = {}
        self._trials_by_host_id: dict[str, list[Trial]] = defaultdict(list)
        self._lost_trials = earlier.lost_trials if earlier else 0
        self.skipped: dict[str, tuple[Finding, ...]] = {}
        """For each host that can run no case, by its name, the findings that say why."""
        if earlier:
            self._resume(earlier)

    @property
    def started(self) -> bool:
        """Tell whether any host has begun to measure."""
        return bool(self._assignments)

    @property
    def trial_count(self) -> int:
        """Count the stored trials, without warm-ups."""
        trials = itertools.chain.from_iterable(self._trials_by_host_id.values())
        return sum(1 for trial in trials if trial.phase in TIMED_PHASES)

    @property
    def share_count(self) -> int:
        """Count the shares of all groups together."""
        return sum(len(shares) for shares in self._shares_by_group.values())

    def expect(self, name: str) -> None:
        """Note that a host has joined, so that it is missed even if it is lost before its survey.

        That is only for a sweep without sharing, in which every host has to measure everything.
        """
        if not self._shared_by and name not in self._shares_by_group:
            self._shares_by_group[name] = (EVERYTHING,)
            self._store()

    def accept_host(self, name: str, survey: Survey) -> str:
        """Note what a host can measure, and return its group. Refuse one that has changed since it began."""
        for key, assignment in self._assignments.items():
            if key.host_name == name:
                check_same_setup(self._record_of(assignment), survey.setup)
        group = group_of(survey.setup, self._shared_by)
        self._shares_by_group[group] = survey.shares
        if not survey.shares:
            self.skipped[name] = survey.skipped
        self._store()
        return group

    def unfinished(self) -> list[tuple[str, str]]:
        """List the work that is left, as pairs of a group and a share."""
        finished = set()
        for assignment in self._assignments.values():
            if assignment.status in _FINISHED:
                finished.add((assignment.group, assignment.share))
        remaining = []
        for group, shares in self._shares_by_group.items():
            remaining += [(group, share) for share in shares if (group, share) not in finished]
        return remaining

    def begun_by(self, group: str, share: str) -> set[str]:
        """Name the hosts of a group that have begun this share."""
        names = set()
        for key, assignment in self._assignments.items():
            if assignment.group == group and key.share == share:
                names.add(key.host_name)
        return names

    def earlier(self, name: str, share: str) -> Stored | None:
        """Return what a host has measured of a share, as a result of its own, or None if it has not begun."""
        assignment = self._assignments.get(_AssignmentKey(name, share))
        if assignment is None:
            return None
        host_trials = self._trials_by_host_id[assignment.host_id]
        trials = tuple(trial for trial in host_trials if trial.case_id in assignment.case_ids)
        return Stored(self._record_of(assignment), trials, self._lost_trials)

    def take_record(self, name: str, group: str, share: str, host_record: RunRecord) -> None:
        """Merge the latest record that a host has sent for its share, and store the whole."""
        (host_id,) = host_record.hosts
        self._assignments[_AssignmentKey(name, share)] = Assignment(
            host_id=host_id,
            group=group,
            share=share,
            status=host_record.status,
            schedule=host_record.schedule,
            environment_ids=tuple(host_record.environments),
            case_ids=tuple(host_record.cases),
            findings=host_record.findings,
        )
        record = self._record
        changes = {
            "hosts": record.hosts | host_record.hosts,
            "environments": record.environments | host_record.environments,
            "cases": record.cases | host_record.cases,
            "exams": record.exams | host_record.exams,
            "reference": record.reference or host_record.reference,
            "model_findings": _merged_model_findings([*record.model_findings, *host_record.model_findings]),
        }
        self._record = record.model_copy(update=changes)
        self._store()

    def take_trial(self, trial: Trial) -> None:
        self._writer.append(trial)
        self._trials_by_host_id[trial.host_id].append(trial)

    def close(self, findings: Collection[Finding], *, hosts_missing: bool) -> None:
        """Store how the sweep ended. `hosts_missing` says that work is left for hosts that are gone."""
        has_failed_share = any(assignment.status == "failed" for assignment in self._assignments.values())
        has_error = any(finding.severity == "error" for finding in findings)
        status: Status
        if hosts_missing:
            status = "interrupted"
        elif has_failed_share or has_error:
            status = "failed"
        else:
            status = "complete"
        self._record = self._record.model_copy(update={"status": status, "finished_at": timestamp()})
        self._store(findings)

    def _resume(self, earlier: Stored) -> None:
        """Take over an earlier sweep's record and trials. Refuse one that was asked for something else."""
        stored = earlier.record
        new_record = self._record
        if not stored.fleet:
            raise InputError("that run was not made by a fleet.", "Resume it without --scheduler.")
        if stored.fleet.request != self._request:
            raise InputError(
                "that run has other settings or another --share, or a model's files have changed.",
                "Give the same command as before, or another --out.",
            )
        self._record = stored
        self._shares_by_group = dict(stored.fleet.work)
        for assignment in stored.fleet.assignments:
            host_name = stored.hosts[assignment.host_id].name
            key = _AssignmentKey(host_name, assignment.share)
            self._assignments[key] = self._resumed_assignment(assignment, new_record)
        for trial in earlier.trials:
            self._trials_by_host_id[trial.host_id].append(trial)
        self._record = stored.model_copy(
            update={"plan": new_record.plan, "status": "running", "finished_at": None}
        )

    def _resumed_assignment(self, assignment: Assignment, new_record: RunRecord) -> Assignment:
        """Give a stored assignment any rounds that are now asked for, and reopen it unless it is complete."""
        schedule = assignment.schedule
        # A sweep that only scores quality has no workloads, and no rounds to add.
        if new_record.workloads:
            # The new record has no cases yet. The host compares the cases when it resumes.
            without_cases = self._record_of(assignment).model_copy(update={"cases": {}})
            schedule = resumed_record(without_cases, new_record).schedule
        was_complete = assignment.status == "complete" and not self._lost_trials
        status = "complete" if was_complete and schedule == assignment.schedule else "running"
        return assignment.model_copy(update={"schedule": schedule, "status": status})

    def _record_of(self, assignment: Assignment) -> RunRecord:
        """Cut the fleet's record down to that of one assignment, as a local run would have it."""
        record = self._record
        return record.model_copy(
            update={
                "fleet": None,
                "schedule": assignment.schedule,
                "hosts": {assignment.host_id: record.hosts[assignment.host_id]},
                "environments": {key: record.environments[key] for key in assignment.environment_ids},
                "cases": {key: record.cases[key] for key in assignment.case_ids},
                "findings": assignment.findings,
                # The stored one may be another host's export. `Job.request` has compared its source.
                "reference": None,
            }
        )

    def _store(self, fleet_findings: Collection[Finding] = ()) -> None:
        """Write the merged record, once a host has begun. `fleet_findings` come before those of the hosts."""
        if not self.started:
            return
        record = self._record
        keys = self._keys_in_plan_order()
        assignments = tuple(self._assignments[key] for key in keys)
        hosts = {}
        cases = {}
        for assignment in assignments:
            hosts[assignment.host_id] = record.hosts[assignment.host_id]
            for case_id in assignment.case_ids:
                cases[case_id] = record.cases[case_id]

        findings_by_host = [(key.host_name, self._assignments[key].findings) for key in keys]
        findings_by_host += self.skipped.items()
        findings = (
            *fleet_findings,
            *merged_across_hosts(findings_by_host),
            *host_differences(record, assignments),
        )
        fleet = Fleet(
            request=self._request,
            shared_by=self._shared_by,
            work=self._shares_by_group,
            assignments=assignments,
        )
        changes = {
            "fleet": fleet,
            "hosts": hosts,
            "cases": cases,
            "schedule": _overall_schedule(assignments),
            "findings": findings,
        }
        self._writer.start(record.model_copy(update=changes))

    def _keys_in_plan_order(self) -> list[_AssignmentKey]:
        """Sort the assignments by the place of their share in the plan, and then by the host's name.

        The order in which hosts began must not count, since the first case is the baseline of comparisons.
        """
        positions = {}
        for shares in self._shares_by_group.values():
            for position, share in enumerate(shares):
                positions[share] = position
        return sorted(self._assignments, key=lambda key: (positions.get(key.share, 0), key.host_name))


def _first_record(job: Job, command: Sequence[str] | None) -> RunRecord:
    """Make the record of a sweep to which no host has added anything yet."""
    command_words = None if command is None else tuple(command)
    workloads = {}
    if job.plan.speed:
        workloads = {workload.id: workload for workload in job.workloads}
    return RunRecord(
        started_at=timestamp(),
        command=command_words,
        plan=job.plan,
        schedule=first_schedule(job.plan, cases=()),
        workloads=workloads,
    )


def _overall_schedule(assignments: Sequence[Assignment]) -> Schedule:
    """Return the schedule of the host that is farthest from the precision that was asked for.

    It counts as `interleaved` (all cases ran in the same rounds) only if the schedules of all hosts do.
    """
    schedules = [assignment.schedule for assignment in assignments]
    farthest = max(schedules, key=_rounds_lacking)
    is_interleaved = all(schedule.interleaved for schedule in schedules)
    return farthest.model_copy(update={"interleaved": is_interleaved})


def _rounds_lacking(schedule: Schedule) -> int:
    return (schedule.rounds_needed or 0) - (schedule.rounds or 0)


def _merged_model_findings(model_findings: Iterable[CaseFinding]) -> tuple[CaseFinding, ...]:
    """Join equal findings about a model into one, with the cases of all.

    Hosts find the same in one model, but may run different cases of it.
    """
    merged: dict[str, CaseFinding] = {}
    for model_finding in model_findings:
        key = model_finding.finding.model_dump_json()
        earlier_ids = merged[key].case_ids if key in merged else ()
        case_ids = dict.fromkeys([*earlier_ids, *model_finding.case_ids])
        merged[key] = CaseFinding(finding=model_finding.finding, case_ids=tuple(case_ids))
    return tuple(merged.values())
