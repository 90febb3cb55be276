"""Tell, without Matplotlib, whether the charts along the tokens of an output are wanted."""

from collections.abc import Sequence

from ovbench.analysis.rows import SpeedRow, workloads_vary
from ovbench.report.subject import Subject


def asks_for_token_latency(subject: Subject) -> bool:
    is_a_column = any(key.startswith("itl_") for key in subject.columns)
    return is_a_column or workloads_vary(subject.analysed.rows, "max_new_tokens")


def any_output_loops(rows: Sequence[SpeedRow]) -> bool:
    return any(row["loop_period"] or row["answer_loop_period"] for row in rows)
