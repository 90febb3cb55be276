"""Which charts a set of rows deserves."""

from collections.abc import Iterator

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.rows import varies
from ovbench.report.charts.along_output import repetition_chart, token_latency_chart
from ovbench.report.charts.speed import speed_chart
from ovbench.report.charts.style import Chart


def charts_for(analysed: Analysed) -> Iterator[Chart]:
    rows = [row for row in analysed.rows if row.samples]
    if not rows:
        return
    shared = [
        str(rows[0][key]) for key in ("label", "weights", "device") if rows[0][key] and not varies(rows, key)
    ]
    machines = dict.fromkeys(host.cpu or host.name for host in analysed.record.hosts.values())
    versions = dict.fromkeys(each.versions.get("openvino") for each in analysed.record.environments.values())
    subtitle = ", ".join([*shared, *machines, *(f"OpenVINO {version}" for version in versions if version)])
    yield speed_chart(rows, subtitle)
    if longer := [row for row in rows if row["tpot_ms"]]:
        yield token_latency_chart(longer, subtitle)
        yield repetition_chart(longer, subtitle)
