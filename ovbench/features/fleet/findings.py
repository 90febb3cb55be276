"""The findings about the hosts of a fleet: that one failed or left, or that they differ in their software.

A finding is a note in the report, and a `Code` is one kind of finding. An assignment is one share on one
host. A share is the part of a sweep's cases that one host measures, named like "weights int4". Without
--share, that is all of them, and the share's name is empty. The second argument of `Code.finding` replaces
the code's own remedy.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ovbench.models.recipe import as_options
from ovbench.schema.errors import OvbenchError
from ovbench.schema.finding import Code, Finding
from ovbench.schema.record import Assignment, RunRecord
from ovbench.schema.text import listed

_MOST_NAMED_HOSTS = 5

HOST_FAILED = Code(
    "host-failed",
    severity="error",
    symptom="fails",
    cause="A host of a [fleet](fleet.md) refused the plan or broke down, for example because it lacks the "
    "exporter or its disk is full. This is only a warning if an identical host took over.",
    cure="Fix what the message names, then give the same command with `--resume`.",
)
HOST_LOST = Code(
    "host-lost",
    severity="error",
    symptom="fails",
    cause="A host left the fleet during the sweep. This is only information if identical hosts took over its "
    "share.",
    cure="Join the host again under the same name, then give the same command with `--resume`.",
)
HOSTS_DIFFER = Code(
    "hosts-differ",
    severity="warning",
    symptom="fails",
    cause="The hosts ran different releases of OpenVINO GenAI, or their exports of one model differ.",
    cure="Install the same versions on every host, and give the plan a folder from `ovbench export`.",
)


def merged_across_hosts(findings_by_host: Iterable[tuple[str, Sequence[Finding]]]) -> Iterator[Finding]:
    """Yield each distinct finding once, with the names of the hosts that have it.

    The argument pairs a host's name with some of its findings.
    """
    distinct: dict[str, Finding] = {}
    host_names: dict[str, set[str]] = defaultdict(set)
    for name, findings in findings_by_host:
        for finding in findings:
            key = finding.model_dump_json()
            distinct.setdefault(key, finding)
            host_names[key].add(name)
    for key, finding in distinct.items():
        message = f"On {_listed(host_names[key])}: {finding.message}"
        evidence = {**finding.evidence, "hosts": sorted(host_names[key])}
        yield finding.model_copy(update={"message": message, "evidence": evidence})


def host_failed(share: str, error: OvbenchError, *, leaves_work: bool) -> Finding:
    """Report that a host could not measure a share. `leaves_work` says that no identical host took over."""
    if share:
        message = f"The cases with {share} were not measured: {error.cause}"
    else:
        message = f"The plan was not measured: {error.cause}"
    if not leaves_work:
        return HOST_FAILED.with_severity("warning").finding(message, error.fix)
    remedy = f"{error.fix} Then give the same command with --resume.".strip()
    return HOST_FAILED.with_severity("error").finding(message, remedy)


def hosts_lost(names: Collection[str], *, leaves_work: bool) -> Finding:
    """Report that hosts have left. `leaves_work` says that no other host could take all their cases over."""
    hosts = _listed(names) or "A host"
    loss = f"{hosts} left the fleet."
    if leaves_work:
        message = f"{loss} Some cases are left unmeasured; the trials so far are stored."
        return HOST_LOST.finding(message, hosts=sorted(names))
    message = f"{loss} Identical hosts measured what was left; the trials so far are stored."
    return HOST_LOST.with_severity("info").finding(message, "", hosts=sorted(names))


def host_differences(record: RunRecord, assignments: Sequence[Assignment]) -> Iterator[Finding]:
    """Report where hosts ran different releases or exports, whose effect would be put down to hardware."""
    # For each subject, such as "OpenVINO GenAI": its values, and the names of the hosts that have each.
    hosts_by_subject: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for assignment in assignments:
        name = record.hosts[assignment.host_id].name
        for subject, value in _software_of(assignment, record):
            hosts_by_subject[subject][value].add(name)

    for subject, hosts_by_value in hosts_by_subject.items():
        if len(hosts_by_value) > 1:
            values = "; ".join(f"{value} on {_listed(names)}" for value, names in hosts_by_value.items())
            evidence = {value: sorted(names) for value, names in hosts_by_value.items()}
            message = f"The hosts differ in more than hardware: {subject} is {values}."
            yield HOSTS_DIFFER.finding(message, **evidence)


def _software_of(assignment: Assignment, record: RunRecord) -> Iterator[tuple[str, str]]:
    """Yield subjects and values for one host's share: its GenAI releases, and the hash of each export.

    A host has several environments under --python. A case's label names its model.
    """
    environments = [record.environments[key] for key in assignment.environment_ids]
    releases = {str(environment.versions.get("openvino-genai")) for environment in environments}
    yield "OpenVINO GenAI", " and ".join(sorted(releases))
    for case_id in assignment.case_ids:
        case = record.cases[case_id]
        if case.model.recipe:
            recipe = as_options(case.model.recipe).removeprefix("--weights ")  # Such as "int4 --symmetric".
            yield f"the {recipe} export of {case.label}", str(case.model.content_hash)


def _listed(names: Collection[str]) -> str:
    """Name the first few hosts and count the others. Without names, the text is empty."""
    return listed(sorted(names), _MOST_NAMED_HOSTS)
