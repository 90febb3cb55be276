"""What a reader has to know about the hosts of a sweep."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ovbench.analysis.traits import case_traits
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Finding
from ovbench.schema.record import Assignment, CaseFinding, RunRecord
from ovbench.schema.text import listed

_NAMED_HOSTS = 5


def by_hosts(told: Iterable[tuple[str, Sequence[Finding]]]) -> Iterator[Finding]:
    """What several hosts say alike is said once."""
    alike: dict[str, tuple[Finding, set[str]]] = {}
    for name, findings in told:
        for finding in findings:
            alike.setdefault(finding.model_dump_json(), (finding, set()))[1].add(name)
    for finding, names in alike.values():
        message, evidence = (
            f"On {_listed(names)}: {finding.message}",
            {**finding.evidence, "hosts": sorted(names)},
        )
        yield finding.model_copy(update={"message": message, "evidence": evidence})


def once_each(about_models: Iterable[CaseFinding]) -> tuple[CaseFinding, ...]:
    """Hosts find the same in one model, but may run different cases of it."""
    merged: dict[str, CaseFinding] = {}
    for each in about_models:
        key = each.finding.model_dump_json()
        case_ids = dict.fromkeys((*merged.get(key, each).case_ids, *each.case_ids))
        merged[key] = CaseFinding(finding=each.finding, case_ids=tuple(case_ids))
    return tuple(merged.values())


def host_failed(share: str, error: OvbenchError, *, missed: bool) -> Finding:
    """Without `missed`, an identical host took over."""
    return Finding(
        code="host-failed",
        severity="error" if missed else "warning",
        message=f"{f'The cases with {share} were' if share else 'The plan was'} not measured: {error.cause}",
        remedy=f"{error.fix} Then give the same command with --resume.".strip() if missed else error.fix,
    )


def hosts_lost(names: Collection[str], *, missed: bool) -> Finding:
    """`missed` is whether work is left that no other host could take over."""
    outcome = "Some cases are left unmeasured" if missed else "Identical hosts measured what was left"
    return Finding(
        code="host-lost",
        severity="error" if missed else "info",
        message=f"{_listed(names) or 'A host'} left the fleet. {outcome}; the trials so far are stored.",
        evidence={"hosts": sorted(names)},
        remedy="Join again under the same name, and give the same command with --resume." if missed else "",
    )


def unlike_hosts(record: RunRecord, assignments: Sequence[Assignment]) -> Iterator[Finding]:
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
                what = f"the {case_traits(case)['weights']} export of {case.label}"
                seen[what][str(case.model.content_hash)].add(name)
    for what, hosts_by_value in seen.items():
        if len(hosts_by_value) > 1:
            values = "; ".join(f"{value} on {_listed(names)}" for value, names in hosts_by_value.items())
            yield Finding(
                code="hosts-differ",
                severity="warning",
                message=f"The hosts differ in more than hardware: {what} is {values}.",
                evidence={value: sorted(names) for value, names in hosts_by_value.items()},
                remedy="Install the same versions on each, and give the plan a folder from `ovbench export`.",
            )


def _listed(names: Collection[str]) -> str:
    return listed(sorted(names), _NAMED_HOSTS)
