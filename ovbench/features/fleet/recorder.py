"""What a fleet has to measure, which host has done what, and the one record that is made of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ovbench.features.fleet.agent import Survey
from ovbench.features.fleet.job import EVERYTHING, Job, group_of
from ovbench.models.recipe import as_options
from ovbench.runner.resume import check_same_setup, resumed_record
from ovbench.runner.schedule import first_schedule
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import Assignment, CaseFinding, Fleet, RunRecord, Status, Stored
from ovbench.schema.text import listed
from ovbench.schema.trial import TIMED_PHASES, Trial
from ovbench.store.writer import Writer, timestamp

_FINISHED = ("complete", "failed")
_NAMED_HOSTS = 5

HOST_FAILED = Code(
    "host-failed",
    "error",
    "fails",
    "A host of a [fleet](fleet.md) refused the plan or broke down, for example because it lacks the "
    "exporter or its disk is full. This is only a warning if an identical host took over.",
    "Fix what the message names, then give the same command with `--resume`.",
)
HOST_LOST = Code(
    "host-lost",
    "error",
    "fails",
    "A host left the fleet during the sweep. This is only information if identical hosts took over its "
    "share.",
    "Join the host again under the same name, then give the same command with `--resume`.",
)
HOSTS_DIFFER = Code(
    "hosts-differ",
    "warning",
    "fails",
    "The hosts ran different releases of OpenVINO GenAI, or their exports of one model differ.",
    "Install the same versions on every host, and give the plan a folder from `ovbench export`.",
)


class FleetRecorder:
    """Nothing is written before a host has accepted the plan, so a refused one leaves no folder."""

    def __init__(
        self, job: Job, writer: Writer, earlier: Stored | None, command: Sequence[str] | None
    ) -> None:
        self._writer = writer
        self._shared_by = job.shared_by
        self._request = job.request
        self._record = RunRecord(
            started_at=timestamp(),
            command=None if command is None else tuple(command),
            plan=job.plan,
            schedule=first_schedule(job.plan, cases=()),
            workloads={each.id: each for each in job.workloads} if job.plan.speed else {},
        )
        self._work: dict[str, tuple[str, ...]] = {}
        self._assignments: dict[tuple[str, str], Assignment] = {}
        """By the host's name and the share."""
        self._trials: dict[str, list[Trial]] = defaultdict(list)
        self._lost_trials = earlier.lost_trials if earlier else 0
        self.skipped: dict[str, tuple[Finding, ...]] = {}
        """Why a host has nothing to do."""
        if earlier:
            self._resume(earlier)

    @property
    def started(self) -> bool:
        return bool(self._assignments)

    @property
    def trial_count(self) -> int:
        """Without warm-ups."""
        return sum(trial.phase in TIMED_PHASES for own in self._trials.values() for trial in own)

    @property
    def share_count(self) -> int:
        return sum(map(len, self._work.values()))

    def expect(self, name: str) -> None:
        """A host that is lost before it has told anything is still missed."""
        if not self._shared_by and name not in self._work:
            self._work[name] = (EVERYTHING,)
            self._store()

    def accept_host(self, name: str, survey: Survey) -> str:
        """Returns its group."""
        for (owner, _), assignment in self._assignments.items():
            if owner == name:
                check_same_setup(self._record_of(assignment), survey.setup)
        group = group_of(survey.setup, self._shared_by)
        self._work[group] = survey.shares
        if not survey.shares:
            self.skipped[name] = survey.skipped
        self._store()
        return group

    def unfinished(self) -> list[tuple[str, str]]:
        """Each is a group and a share."""
        done = {(each.group, each.share) for each in self._assignments.values() if each.status in _FINISHED}
        wanted = ((group, share) for group, shares in self._work.items() for share in shares)
        return [each for each in wanted if each not in done]

    def begun_by(self, group: str, share: str) -> set[str]:
        return {
            name for (name, own), each in self._assignments.items() if (each.group, own) == (group, share)
        }

    def earlier(self, name: str, share: str) -> Stored | None:
        """What the host would find in a result folder of its own."""
        assignment = self._assignments.get((name, share))
        if assignment is None:
            return None
        trials = (trial for trial in self._trials[assignment.host_id] if trial.case_id in assignment.case_ids)
        return Stored(self._record_of(assignment), tuple(trials), self._lost_trials)

    def take_record(self, name: str, group: str, share: str, theirs: RunRecord) -> None:
        (host_id,) = theirs.hosts
        self._assignments[name, share] = Assignment(
            host_id=host_id,
            group=group,
            share=share,
            status=theirs.status,
            schedule=theirs.schedule,
            environment_ids=tuple(theirs.environments),
            case_ids=tuple(theirs.cases),
            findings=theirs.findings,
        )
        ours = self._record
        tables = {
            table: getattr(ours, table) | getattr(theirs, table)
            for table in ("hosts", "environments", "cases", "exams")
        }
        about_models = _merged([*ours.model_findings, *theirs.model_findings])
        self._record = ours.model_copy(update={**tables, "model_findings": about_models})
        self._store()

    def take_trial(self, trial: Trial) -> None:
        self._writer.append(trial)
        self._trials[trial.host_id].append(trial)

    def close(self, findings: Collection[Finding], *, hosts_missing: bool) -> None:
        failed = any(each.status == "failed" for each in self._assignments.values())
        failed |= any(each.severity == "error" for each in findings)
        status: Status = "interrupted" if hosts_missing else "failed" if failed else "complete"
        self._record = self._record.model_copy(update={"status": status, "finished_at": timestamp()})
        self._store(findings)

    def _resume(self, earlier: Stored) -> None:
        stored, now = earlier.record, self._record
        if not stored.fleet:
            raise InputError("that run was not made by a fleet.", "Resume it without --scheduler.")
        if stored.fleet.request != self._request:
            raise InputError(
                "that run has other settings or another --share, or a model's files have changed.",
                "Give the same command as before, or another --out.",
            )
        self._record, self._work = stored, dict(stored.fleet.work)
        for assignment in stored.fleet.assignments:
            before = self._record_of(assignment).model_copy(update={"cases": {}})
            # Only scoring has no rounds to add.
            schedule = resumed_record(before, now).schedule if now.workloads else before.schedule
            is_done = assignment.status == "complete" and not earlier.lost_trials
            status = "complete" if is_done and schedule == before.schedule else "running"
            name = stored.hosts[assignment.host_id].name
            self._assignments[name, assignment.share] = assignment.model_copy(
                update={"schedule": schedule, "status": status}
            )
        for trial in earlier.trials:
            self._trials[trial.host_id].append(trial)
        self._record = stored.model_copy(update={"plan": now.plan, "status": "running", "finished_at": None})

    def _record_of(self, assignment: Assignment) -> RunRecord:
        record = self._record
        return record.model_copy(
            update={
                "fleet": None,
                "schedule": assignment.schedule,
                "hosts": {assignment.host_id: record.hosts[assignment.host_id]},
                "environments": {key: record.environments[key] for key in assignment.environment_ids},
                "cases": {key: record.cases[key] for key in assignment.case_ids},
                "findings": assignment.findings,
            }
        )

    def _store(self, findings: Collection[Finding] = ()) -> None:
        if not self.started:
            return
        record = self._record
        # By the plan and the hosts' names, not by who was first, since the first case is the baseline.
        places = {share: place for shares in self._work.values() for place, share in enumerate(shares)}
        ordered = sorted(self._assignments.items(), key=lambda item: (places.get(item[0][1], 0), item[0][0]))
        assignments = tuple(each for _, each in ordered)
        told = [*((name, each.findings) for (name, _), each in ordered), *self.skipped.items()]
        changes = {
            "fleet": Fleet(
                request=self._request, shared_by=self._shared_by, work=self._work, assignments=assignments
            ),
            "hosts": {each.host_id: record.hosts[each.host_id] for each in assignments},
            "cases": {key: record.cases[key] for each in assignments for key in each.case_ids},
            # Of the host that is farthest from the precision that was asked for.
            "schedule": min(
                (each.schedule for each in assignments),
                key=lambda schedule: (schedule.rounds or 0) - (schedule.rounds_needed or 0),
            ).model_copy(update={"interleaved": all(each.schedule.interleaved for each in assignments)}),
            "findings": (*findings, *by_hosts(told), *_host_differences(record, assignments)),
        }
        self._writer.start(record.model_copy(update=changes))


def by_hosts(told: Iterable[tuple[str, Sequence[Finding]]]) -> Iterator[Finding]:
    """What several hosts say alike is said once."""
    alike: dict[str, tuple[Finding, set[str]]] = {}
    for name, findings in told:
        for finding in findings:
            alike.setdefault(finding.model_dump_json(), (finding, set()))[1].add(name)
    for finding, names in alike.values():
        message = f"On {_listed(names)}: {finding.message}"
        evidence = {**finding.evidence, "hosts": sorted(names)}
        yield finding.model_copy(update={"message": message, "evidence": evidence})


def host_failed(share: str, error: OvbenchError, *, missed: bool) -> Finding:
    """Without `missed`, an identical host took over."""
    return HOST_FAILED.at("error" if missed else "warning").finding(
        f"{f'The cases with {share} were' if share else 'The plan was'} not measured: {error.cause}",
        f"{error.fix} Then give the same command with --resume.".strip() if missed else error.fix,
    )


def hosts_lost(names: Collection[str], *, missed: bool) -> Finding:
    """`missed` is whether work is left that no other host could take over."""
    loss = f"{_listed(names) or 'A host'} left the fleet."
    if missed:
        message = f"{loss} Some cases are left unmeasured; the trials so far are stored."
        return HOST_LOST.finding(message, hosts=sorted(names))
    message = f"{loss} Identical hosts measured what was left; the trials so far are stored."
    return HOST_LOST.at("info").finding(message, "", hosts=sorted(names))


def _merged(about_models: Iterable[CaseFinding]) -> tuple[CaseFinding, ...]:
    """Hosts find the same in one model, but may run different cases of it."""
    merged: dict[str, CaseFinding] = {}
    for each in about_models:
        key = each.finding.model_dump_json()
        case_ids = dict.fromkeys((*merged.get(key, each).case_ids, *each.case_ids))
        merged[key] = CaseFinding(finding=each.finding, case_ids=tuple(case_ids))
    return tuple(merged.values())


def _host_differences(record: RunRecord, assignments: Sequence[Assignment]) -> Iterator[Finding]:
    """A difference between hosts reads as one of hardware, so any other is pointed out."""
    seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for assignment in assignments:
        name = record.hosts[assignment.host_id].name
        releases = {
            record.environments[key].versions.get("openvino-genai") for key in assignment.environment_ids
        }
        seen["OpenVINO GenAI"][" and ".join(sorted(map(str, releases)))].add(name)
        for case in (record.cases[key] for key in assignment.case_ids):
            if case.model.recipe:
                what = (
                    f"the {as_options(case.model.recipe).removeprefix('--weights ')} export of {case.label}"
                )
                seen[what][str(case.model.content_hash)].add(name)
    for what, hosts_by_value in seen.items():
        if len(hosts_by_value) > 1:
            values = "; ".join(f"{value} on {_listed(names)}" for value, names in hosts_by_value.items())
            yield HOSTS_DIFFER.finding(
                f"The hosts differ in more than hardware: {what} is {values}.",
                **{value: sorted(names) for value, names in hosts_by_value.items()},
            )


def _listed(names: Collection[str]) -> str:
    return listed(sorted(names), _NAMED_HOSTS)
