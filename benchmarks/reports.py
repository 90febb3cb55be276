"""How `ovbench report` grows with its store, and whether the page stays usable."""

import contextlib
import itertools
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cyclopts
import psutil

from benchmarks.common import OVBENCH, judged
from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import ModelInfo
from ovbench.schema.record import RunRecord
from ovbench.schema.trial import Generation, Memory, Output, Trial
from ovbench.store.reader import RUN_FILE, TRIALS_FILE

HOST, ENVIRONMENT = Host(name="bench", cpu="Some CPU"), Environment(versions={})
STARTED = "2026-01-01T00:00:00.000+00:00"
TOKENS, ROUNDS, REPEATS = 128, 3, 3
WORKLOADS = [
    Workload(prompt=Prompt(id=f"in{length}", turns=("prose",)), input_tokens=length, mode=mode)
    for length in (32, 128, 512, 2048)
    for mode in ("fixed", "eos")
]


def write_store(folder: Path, trials: int) -> None:
    """A sweep over models, weights and threads. More trials are more cases, which is the hard way to grow."""
    axes = (
        (f"model-{n}", weights, 2**t)
        for n in itertools.count()
        for weights in ("int8", "int4")
        for t in range(5)
    )
    cases = [
        Case(
            label=name,
            model=ModelInfo(source=name, name=name, weights=weights, content_hash=weights),
            threads=threads,
        )
        for name, weights, threads in itertools.islice(
            axes, -(-trials // (len(WORKLOADS) * ROUNDS * REPEATS))
        )
    ]
    record = RunRecord(
        status="complete",
        started_at=STARTED,
        hosts={HOST.id: HOST},
        environments={ENVIRONMENT.id: ENVIRONMENT},
        cases={case.id: case for case in cases},
        workloads={workload.id: workload for workload in WORKLOADS},
    )
    folder.mkdir()
    (folder / RUN_FILE).write_text(record.model_dump_json(), encoding="utf-8")
    with (folder / TRIALS_FILE).open("w", encoding="utf-8") as lines:
        lines.writelines(
            trial.model_dump_json() + "\n" for trial in itertools.islice(_trials(record), trials)
        )


def _trials(record: RunRecord) -> Iterator[Trial]:
    chance, place = random.Random(0), {"host_id": HOST.id, "environment_id": ENVIRONMENT.id}
    for case_id in record.cases:
        step_ms, mb = chance.uniform(10, 60), chance.uniform(500, 5000)
        memory = Memory(rss_before_mb=mb, rss_after_mb=mb, peak_rss_mb=mb, process_peak_rss_mb=mb)
        for workload_id, workload in record.workloads.items():
            ids = tuple(chance.choices(range(300, 1000), k=TOKENS))
            text, length = " ".join(f"w{token}" for token in ids), workload.input_tokens or 1
            output = Output(token_ids=ids, token_count=TOKENS, finish_reason="length", text=text, answer=text)
            for number, repeat in itertools.product(range(1, ROUNDS + 1), range(1, REPEATS + 1)):
                steps = [step_ms * chance.uniform(0.9, 1.1) for _ in ids[1:]]
                times = tuple(itertools.accumulate(steps, initial=steps[0] * length / 8))
                payload = Generation(
                    input_tokens=length,
                    outputs=(output,),
                    step_times_ms=times,
                    step_tokens=(1,) * TOKENS,
                    e2e_ms=times[-1],
                )
                ran = {"case_id": case_id, "workload_id": workload_id, "process_id": f"{case_id}-{number}"}
                yield Trial(
                    **place,
                    **ran,
                    round=number,
                    repeat=repeat,
                    started_at=STARTED,
                    memory=memory,
                    payload=payload,
                )


def report_cost(folder: Path, *options: str) -> tuple[float, float]:
    """Seconds and peak MiB of the whole command, with every format."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([*OVBENCH, "report", folder, *options], stdout=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, running.memory_info().rss)
            time.sleep(0.02)
    assert running.returncode == 0
    return time.perf_counter() - started, peak / 2**20


def page_waits_s(page_file: Path) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        actions: dict[str, Callable[[], object]] = {
            "opens": lambda: page.goto(page_file.as_uri()),
            "sorts": page.locator("th", has_text="tok/s").last.click,
            "filters": lambda: page.fill("#filter", "int4 fixed"),
        }
        waits = {}
        for name, act in actions.items():
            started = time.perf_counter()
            act()
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            waits[name] = time.perf_counter() - started
    return waits


def main(trials: int = 10_000, runs: int = 3) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_store(six := Path(scratch, "six"), 6 * len(WORKLOADS) * ROUNDS * REPEATS)
        six_s = statistics.median(
            report_cost(six, "--x", "threads", "--y", "tpot_ms")[0] for _ in range(runs)
        )
        write_store(small, trials)
        write_store(large, 10 * trials)
        costs = [(*report_cost(small), *report_cost(large)) for _ in range(runs)]
        small_s, small_mb, large_s, large_mb = map(statistics.median, zip(*costs, strict=True))
        waits, page_mb = page_waits_s(large / "report.html"), (large / "report.html").stat().st_size / 2**20
    met = [
        judged("six cases, with a chart of one's own", f"{six_s:.1f} s, target 3 s", six_s < 3),
        judged(f"{trials:,} trials", f"{small_s:.1f} s, target 15 s", small_s < 15),
        judged("their memory", f"{small_mb:,.0f} MiB, target 1 GB", small_mb * 2**20 < 1e9),
        judged(
            "ten times as many", f"{large_s:.1f} s, {large_s / small_s:.1f} times", large_s <= 10 * small_s
        ),
        judged(
            "their memory", f"{large_mb:,.0f} MiB, {large_mb / small_mb:.1f} times", large_mb <= 10 * small_mb
        ),
        *(
            judged(f"their page of {page_mb:.1f} MiB {name}", f"{wait:.2f} s, target {limit} s", wait < limit)
            for (name, wait), limit in zip(waits.items(), (3, 1, 1), strict=True)
        ),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    cyclopts.run(main)
