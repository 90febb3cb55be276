"""Do the error rates and the intervals hold? The real scheduler runs on made-up and recorded machines."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import cyclopts

from ovbench.analysis.case_summaries import summarize_cases
from ovbench.analysis.comparison import Comparison
from tests.simulated.machines import MACHINES
from tests.simulated.runs import TWO_LENGTHS, Model, run, run_comparison

app = cyclopts.App()
_KEYS = ("decode_tok_s", "ttft_ms")
_FORMATS = {"fp16": Model(20.0, 1.5), "int8": Model(13.0, 1.0), "int4": Model(11.5, 0.95)}


def _share(events: Iterable[object]) -> str:
    return f"{statistics.fmean(map(bool, events)):.1%}"


def _holds(comparison: Comparison, ratio: float) -> bool:
    """No interval claims nothing."""
    return comparison.half_width is None or abs(math.log(comparison.ratio / ratio)) <= comparison.half_width


def _is_within(comparison: Comparison, share: float) -> bool:
    return comparison.half_width is not None and comparison.half_width <= math.log1p(share)


def _for_each_machine(machines: Sequence[str], figures: Callable[[str], dict[str, str]]) -> None:
    for name in machines or MACHINES:
        print(
            f"{name:19}", "; ".join(f"{what} {figure}" for what, figure in figures(name).items()), flush=True
        )


@app.command
def compare(*machines: str, slower: float = 0.0, tries: int = 200, gate: bool = False) -> None:
    """B takes `slower` more time for each step and each first token."""
    b = Model(step_ms=13 * (1 + slower), prompt_token_ms=1 + slower)
    truths = {"decode_tok_s": 1 / (1 + slower), "ttft_ms": 1 + slower}

    def figures(name: str) -> dict[str, str]:
        limit = 0.05 if gate else None
        results = [
            run_comparison(MACHINES[name], Model(), b, seed, fail_slower=limit) for seed in range(tries)
        ]
        pooled = [compared.pairs[0].pooled for _, compared in results]
        verdicts = [[comparison.verdict for comparison in both] for both in pooled]
        found = {
            "both same": _share(set(both) == {"same"} for both in verdicts),
            "either different": _share({"faster", "slower"} & set(both) for both in verdicts),
            "decode slower": _share(both[0] == "slower" for both in verdicts),
            "median": f"{statistics.median(outcome.seconds for outcome, _ in results):.0f} s",
        }
        for place, key in enumerate(_KEYS):
            found[f"{key} covered"] = _share(_holds(both[place], truths[key]) for both in pooled)
        if gate:
            found["gate fails"] = _share(
                compared.gate and not compared.gate.passed for _, compared in results
            )
        return found

    _for_each_machine(machines, figures)


@app.command
def sweep(*machines: str, tries: int = 200) -> None:
    """Three formats at two lengths."""

    def figures(name: str) -> dict[str, str]:
        outcomes = [run(MACHINES[name], _FORMATS, seed, TWO_LENGTHS) for seed in range(tries)]
        gains = [summarize_cases(outcome.analysed)[1:] for outcome in outcomes]
        found = {"median": f"{statistics.median(outcome.seconds for outcome in outcomes):.0f} s"}
        for key, target in zip(_KEYS, (0.05, 0.08), strict=True):
            found[f"{key} within {target:.0%}"] = _share(
                all(_is_within(summary.comparisons[key], target) for summary in both) for both in gains
            )
            found[f"{key} both covered"] = _share(
                all(
                    _holds(summary.comparisons[key], _true_ratio(summary.first["label"], key))
                    for summary in both
                )
                for both in gains
            )
        found["noisy-machine"] = _share("noisy-machine" in outcome.codes for outcome in outcomes)
        return found

    _for_each_machine(machines, figures)


def _true_ratio(label: str, key: str) -> float:
    base, model = _FORMATS["fp16"], _FORMATS[label]
    if key == "ttft_ms":
        return model.prompt_token_ms / base.prompt_token_ms
    return base.step_ms / model.step_ms


@app.command
def single(*machines: str, tries: int = 200) -> None:
    """A default run of one model."""
    truth_ms = Model().tpot_ms()

    def figures(name: str) -> dict[str, str]:
        outcomes = [run(MACHINES[name], {"m": Model()}, seed) for seed in range(tries)]
        rows = [outcome.row("m") for outcome in outcomes]
        with_interval = [row for row in rows if row["tpot_ms_high"]]
        return {
            "median": f"{statistics.median(outcome.seconds for outcome in outcomes):.0f} s",
            "within 5%": _share(
                row in with_interval and row["tpot_ms_high"] <= 1.05 * row["tpot_ms"] for row in rows
            ),
            "covered": _share(row["tpot_ms_low"] <= truth_ms <= row["tpot_ms_high"] for row in with_interval),
            "TPOT off by": f"{statistics.fmean(row['tpot_ms'] / truth_ms - 1 for row in rows):+.1%}",
            "set aside": f"{statistics.fmean(row['disturbed_share'] for row in rows):.0%}",
            "noisy-machine": _share("noisy-machine" in outcome.codes for outcome in outcomes),
        }

    _for_each_machine(machines, figures)


if __name__ == "__main__":
    app()
