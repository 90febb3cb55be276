"""Decode and prefill as shares of what the machine can do."""

from collections.abc import Sequence

from ovbench.analysis.limits import SHARE_KEYS, limits_for
from ovbench.analysis.rows import Row, varies
from ovbench.report.summary import Column, Table, case_column, make_table, text_column
from ovbench.schema.text import counted

_MOST_PROBES = 6


def rows_with_limits(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.samples and row.host.limits and not row.is_served]


def limits_table(rows: Sequence[Row], among: Sequence[Row]) -> Table:
    def figure(heading: str, key: str, style: str) -> Column:
        return Column(heading, lambda row: "-" if row[key] is None else format(row[key], style))

    columns = [
        *([text_column("host", "host")] if varies(among, "host") else []),
        *([case_column(among)] if varies(among, "case") else []),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        figure("decode GB/s", "weights_gb_s", ",.1f"),
        figure("of bandwidth", "bandwidth_share", ".0%"),
        figure("prefill GFLOP/s", "prefill_gflop_s", ",.1f"),
        figure("of compute", "compute_share", ".0%"),
    ]
    return make_table(columns, rows)


def limits_legend(rows: Sequence[Row]) -> str:
    probes = dict.fromkeys(
        f"{row.host.name} "
        * varies(rows, "host")
        + f"{limits.device}{' with ' + counted(limits.threads, 'thread') if limits.threads else ''} read "
        f"{limits.bandwidth_gb_s:,.1f} GB/s and reached {limits.float_gflop_s:,.0f} GFLOP/s, or "
        f"{limits.quantized_gflop_s:,.0f} with int8 weights, on {limits.measured_at[:10]}."
        + " That probe ran beside other work, so the shares may be too high."
        * limits.disturbed
        for row in rows
        if (limits := limits_for(row.values, row.host))
    )
    reasons = dict.fromkeys(
        filter(None, (row["null_reasons"].get(key) for row in rows for key in SHARE_KEYS))
    )
    beyond = any((row[key] or 0) > 1 for row in rows for key in SHARE_KEYS)
    parts = [
        "Distance from the probed limits. Decode reads the stored weights once a step, and prefill takes two "
        "operations a weight and token. That leaves out attention and the KV cache, and does not hold for a "
        "mixture of experts or a model that fits in cache.",
        *list(probes)[:_MOST_PROBES],
        f"No share where {'; or where '.join(reasons)}." if reasons else "",
        "Over 100%: the probe was disturbed, or the runtime holds the weights in fewer bits."
        if beyond
        else "",
    ]
    return " ".join(filter(None, parts))
