"""Does `tune` come within 5% of the best of the full grid, in a third of the grid's time?

The grid is an ordinary sweep. Its time is that of its timings alone, while tune's holds its scores and final
rounds too; exports are in neither. The grid's best is its fastest case that passes tune's own rules.
"""

import functools
import tempfile
import time
from pathlib import Path

import cyclopts

from benchmarks.common import SMOL, judged, shown
from ovbench.analysis.comparison import compare_rows
from ovbench.analysis.rows import SpeedRow
from ovbench.cli.option_group import parse_value
from ovbench.features.tune.candidates import Baseline
from ovbench.features.tune.run import tune
from ovbench.report.results import Results, analysis_of, read_results
from ovbench.runner.run import RunRequest, execute, open_run
from ovbench.schema.axes import case_traits, comparable_text
from ovbench.schema.options import OPTIONS
from ovbench.schema.plan import Plan, parse_plan
from ovbench.schema.record import Aim

QUESTION = "Explain in a few sentences why the sky is blue."
KEY = "decode_tok_s"


def main(
    model: str = SMOL,
    *,
    weights: str | None = None,
    threads: str = "1,2",
    pinning: str = "on",
    attention: str = "PA,SDPA",
    kv_precision: str = "u8,f16",
    group_size: str = "32,0",
    prompt_lookup: str = "off,on",
    prompt: str = QUESTION,
    max_new_tokens: int = 48,
    grid_rounds: int = 3,
    final_rounds: int = 8,
    out: Path | None = None,
) -> int:
    """Each list is an axis of the grid, and should hold the runtime's default."""
    typed = {
        "weights": weights,
        "device": "CPU",
        "threads": threads,
        "pinning": pinning,
        "attention": attention,
        "kv_precision": kv_precision,
        "set": [f"DYNAMIC_QUANTIZATION_GROUP_SIZE={group_size}", "ENABLE_HYPER_THREADING=false"],
        "prompt_lookup": prompt_lookup,
    }
    axes = {key: parse_value(OPTIONS[key], text) for key, text in typed.items() if text is not None}
    work = {"models": model, "prompt": prompt, "mode": "eos", "max_new_tokens": max_new_tokens}
    plan = parse_plan(work | axes)
    timing = plan.model_copy(update={"rounds": grid_rounds})
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        # Exports come now, so that neither side pays for them.
        for each in plan.weights or (None,):
            once = {"models": model, "weights": each or (), "prompt": "Hi", "max_new_tokens": 1, "repeats": 1}
            execute(RunRequest(parse_plan(once), out=folder / f"export-{each}"))
        started = time.monotonic()
        grid = analysis_of(execute(RunRequest(timing, out=folder / "grid")))
        grid_s, started = time.monotonic() - started, time.monotonic()
        # The rest of the third is for the checks that come before the budget.
        tuned = analysis_of(
            tune(RunRequest(plan.model_copy(update={"budget": 0.31 * grid_s}), out=folder / "tune"), Aim())
        )
        tune_s = time.monotonic() - started

        outcome = tuned.derived["tune"]
        ours, usual = (
            _same_in(grid.rows, row) for row in (outcome.winning_row or tuned.rows[0], tuned.rows[0])
        )
        best = _best(grid.rows, usual, outcome.baseline, plan, folder)
        print(f"        grid: {len(grid.record.cases)} cases, best {best['case']}")
        print(f"        tune: {len(outcome.candidates)} tried, chose {ours['case']} ({outcome.winner})")
        again = timing.model_copy(update={"rounds": final_rounds, "repeats": 5})
        close = _is_close(best, ours, again, folder)
    quick = judged("tune's time over the grid's", f"{tune_s:.0f} s / {grid_s:.0f} s", tune_s <= grid_s / 3)
    return 0 if close and quick else 1


def _settings(row: SpeedRow) -> tuple[object, ...]:
    """As they ran, whether they were asked for or left to the runtime."""
    assert row.description
    effective = ("KV_CACHE_PRECISION", "ENABLE_CPU_PINNING", "DYNAMIC_QUANTIZATION_GROUP_SIZE")
    return (
        *(row[key] for key in ("weights", "threads", "attention", "prompt_lookup")),
        *(comparable_text(row.case.properties.get(key, row.description.effective[key])) for key in effective),
    )


def _same_in(grid: list[SpeedRow], row: SpeedRow) -> SpeedRow:
    return next(one for one in grid if one.samples and _settings(one) == _settings(row))


def _only(rows: list[SpeedRow], plan: Plan, out: Path) -> Results:
    """Runs just these cases of the grid, taking turns."""

    wanted = [{**case_traits(row.case), "weights": row["weights"] if plan.weights else None} for row in rows]
    with open_run(RunRequest(plan, out=out)) as run:
        run.expansion.cases = [
            each
            for each in run.expansion.cases
            if {**case_traits(each[0]), **({} if plan.weights else {"weights": None})} in wanted
        ]
        run.prepare()
        run.start_with_schedule()
        run.measure()
    return read_results(run.folder)


def _best(grid: list[SpeedRow], defaults: SpeedRow, baseline: Baseline, plan: Plan, folder: Path) -> SpeedRow:
    @functools.cache
    def perplexity(case_id: str) -> float:
        rows = [row for row in grid if row.case_id == case_id]
        scored = _only(rows, plan.model_copy(update={"speed": False}), folder / f"score-{case_id}")
        return float(scored.rows[0]["perplexity"])

    damaged = set()
    for row in sorted((row for row in grid if row[KEY]), key=lambda row: row[KEY], reverse=True):
        if row["weights"] in damaged or baseline.fault([row]):
            continue
        loss = perplexity(row.case_id) / perplexity(defaults.case_id) - 1
        if loss <= Aim().max_quality_loss:
            return row
        # Its siblings are no better, and scoring them all would take minutes.
        if loss > 0.2:
            damaged.add(row["weights"])
    return defaults


def _is_close(best: SpeedRow, ours: SpeedRow, plan: Plan, folder: Path) -> bool:
    what = "decode speed of tune's answer over the grid's best, measured again"
    if best is ours:
        return judged(what, "they are the same case", True)
    rows = {row.case_id: row for row in analysis_of(_only([best, ours], plan, folder / "again")).rows}
    ratio = compare_rows([(rows[best.case_id], rows[ours.case_id])], KEY)
    return judged(what, shown(ratio), ratio.ratio >= 0.95)


if __name__ == "__main__":
    cyclopts.run(main)
