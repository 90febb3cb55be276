"""Results of every kind, with known figures."""

import math

from ovbench.schema.case import Case
from ovbench.schema.finding import Finding
from ovbench.schema.load import Load, LoadTest, Request, Slo
from ovbench.schema.model import ModelInfo
from ovbench.schema.quality import ChoiceScore, Divergence, Evaluation, Score, ScoredItem, TextScore
from ovbench.schema.trial import Memory
from tests.builders import HOST, case, generation, stored, timed, workload

FIXED = workload(mode="fixed", max_new_tokens=8)
HOSTILE = '=cmd|x <script>alert(1)</script> $\\frac{$ [red]*a*[/] \x1b[2J 你好\r\n"second", line'
LOOPING = (11, 12, 13, 2, *[7, 8, 9] * 10)
REFERENCE = ModelInfo(source="org/original", name="original", content_hash="original")
# Tokens a second, MiB on disk and perplexity. The last is beaten by int8 in both speed and quality.
VARIANTS = {"fp16": (25, 260, 20.0), "int8": (50, 130, 20.2), "int4": (80, 80, 26.0), "q4_0": (40, 90, 28.0)}


def both_modes():
    return stored(
        [
            (case(), workload(mode="fixed"), generation(100, 10, LOOPING, end=4)),
            (case(), workload(mode="eos"), generation(90, 20, LOOPING[:4], end=4)),
        ]
    )


def hostile(text):
    """With the text wherever a user or a model can put some."""
    said = generation(ids=LOOPING, end=4, text=f"It is {text}, I think.")
    entries = [(case(label), workload(text, text, mode="fixed"), said) for label in (text, "plain")]
    finding = Finding(code="case-failed", severity="info", message=text, remedy=text)
    return stored(entries, other_host(text, text), findings=[finding], command=("ovbench", "run", text))


def speeds(tok_s, host=HOST, **timing):
    """Cases by their label. The first token takes as long as ten others."""
    entries = [
        entry
        for label, rate in tok_s.items()
        for entry in timed(case(label), FIXED, rate, 1e4 / rate, **timing)
    ]
    return stored(entries, host)


def other_host(name, cpu="Another CPU"):
    return HOST.model_copy(update={"name": name, "cpu": cpu})


def variant(weights, label="m", **settings):
    size = VARIANTS[weights][1] * 2**20
    model = ModelInfo(source="org/m", name="m", weights=weights, content_hash=weights, size_bytes=size)
    return Case(label=label, model=model, **settings)


def sweep(weights=("int8", "int4"), threads=(1, 2, 4), works=(FIXED,), label="m"):
    """Speed goes with the root of the threads. The first token takes a millisecond for each input token."""
    return stored(
        [
            (*entry, {**fields, "memory": holding(VARIANTS[name][1] + 300)})
            for name in weights
            for count in threads
            for asked in works
            for length in [asked.input_tokens or 50 + asked.depth]
            for rate in [VARIANTS[name][0] * math.sqrt(count) / (1 + asked.depth / 1000)]
            for *entry, fields in timed(
                variant(name, label, threads=count), asked, rate, length, input_tokens=length
            )
        ]
    )


def scores(one, perplexity, text_name="a text"):
    """Against a reference whose perplexity is 20. Of every ten questions, 140 / perplexity are answered."""
    log_probs, reference = ((-math.log(value),) * 300 for value in (perplexity, 20))
    windows = {"window": 512, "stride": 256, "scored_bytes": 1200, "tokens_hash": "tokens"}
    items = [
        ScoredItem(answer=int(number % 10 >= 140 // perplexity), log_likelihoods=(-1, -2), characters=(1, 1))
        for number in range(100)
    ]
    results = {
        "text": TextScore(log_probs=log_probs, reference_log_probs=reference, **windows),
        "divergence": Divergence(kl=(math.log(perplexity / 20),) * 300, same_top=(True,) * 300),
        "choices": ChoiceScore(items=items),
    }
    return [
        (one, Evaluation(kind=kind, name=text_name, reference=REFERENCE), Score(elapsed_s=1, result=result))
        for kind, result in results.items()
    ]


def quality(*, with_speed):
    entries = []
    for weights, (tok_s, _, perplexity) in VARIANTS.items():
        entries += scores(variant(weights), perplexity) + with_speed * timed(variant(weights), FIXED, tok_s)
    return stored(entries)


def under_load(labels=("m",)):
    """Each user gets 100 tokens a second in all, and adds 50 ms to the first token. 200 ms are allowed."""
    entries = []
    for slowness, label in enumerate(labels, start=1):
        for users in (1, 4, 16):
            times = [50.0 * users * slowness + 10 * step for step in range(10)]
            request = Request(
                outcome="completed",
                due_ms=0,
                sent_ms=0,
                ended_ms=times[-1],
                cache="cold",
                step_times_ms=times,
                input_tokens=5,
                output_tokens=10,
                answer="Paris",
            )
            load = Load(workload_ids=(FIXED.id,), concurrency=users, slo=Slo(ttft_ms=200))
            entries.append(
                (case(label), load, LoadTest(requests=[request] * 100, wall_ms=1e4 / users * slowness))
            )
    return stored(entries, workloads={FIXED.id: FIXED})


def holding(mb):
    return Memory(rss_before_mb=mb, rss_after_mb=mb, peak_rss_mb=mb, process_peak_rss_mb=mb)
