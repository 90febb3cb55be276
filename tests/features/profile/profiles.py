"""Stored profiles written by hand, so that every figure is known."""

import random

from ovbench.analysis.analyse import analyse
from ovbench.report.contents import Report
from ovbench.schema.operators import Operator, OperatorTimes, Stretch, Weight
from ovbench.schema.record import Schedule
from tests.builders import generation, stored, workload

IDS = tuple(range(20, 45))
INPUT_TOKENS = 50
# With 1 ms between the operators and 0.5 ms around the inference, a decode step takes 10 ms.
DECODE_MS = {"attention": 1.0, "projections": 1.5, "mlp": 4.0, "output head": 2.0}
PREFILL_FACTOR = 10


def times(decode_ms=DECODE_MS, *, types=None, kernel="jit", ids=IDS, hits=(), scatter=lambda: 1):
    """Each group has two operators, in two layers. `hits` are the stretches in which the first is delayed."""
    operators = []
    for group in decode_ms:
        weight_type = (types or {}).get(group, "u8")
        weight = Weight(type=weight_type, bits=int(weight_type[1:]), shape=(1000, 2000))
        operators += [
            Operator(
                name=f"__module.model.layers.{layer}.{group}/MatMul",
                type="Attention" if group == "attention" else "FullyConnected",
                group=group,
                weight=None if group == "attention" else weight,
                is_for_last_token=group == "output head",
            )
            for layer in range(2)
        ]
    each_us = [500 * decode_ms[operator.group] * scatter() for operator in operators]
    stretches = []
    for number, kind in enumerate(["prefill", "decode", "decode", "decode"] * 3):
        factor = PREFILL_FACTOR if kind == "prefill" else 1
        operators_us = [factor * us for us in each_us]
        operators_us[0] += 9000 * (number in hits)
        stretches.append(Stretch(kind=kind, inference_us=sum(operators_us) + 1000, operators_us=operators_us))
    kernels = tuple(kernel if operator.group == "mlp" else "jit" for operator in operators)
    return OperatorTimes(
        operators=operators,
        kernels={"prefill": kernels, "decode": kernels},
        stretches=stretches,
        token_ids=ids,
    )


def profiled(one, decode_ms=DECODE_MS, *, asked=None, rounds=3, noise=0.0, pipeline_factors=(1, 1), **fields):
    """Entries for `stored`. Each trial of the pipeline takes as long as the profile, times its factor."""
    asked = asked or workload("in50", input_tokens=INPUT_TOKENS)
    entries = []
    for repeat, factor in enumerate(pipeline_factors, start=1):
        first_ms = factor * (PREFILL_FACTOR * sum(decode_ms.values()) + 1)
        later_ms = factor * (sum(decode_ms.values()) + 1)
        inference = {"first_inference_ms": first_ms, "later_inference_ms": later_ms}
        real = generation(first_ms + 0.5, later_ms + 0.5, IDS, input_tokens=asked.input_tokens, **inference)
        entries.append((one, asked, real, {"repeat": repeat}))

    chance = random.Random(one.id + asked.id)
    for number in range(1, rounds + 1):
        operators = times(decode_ms, scatter=lambda: chance.gauss(1, noise), **fields)
        place = {"round": number, "process_id": f"{one.id}-{number}", "phase": "profiled"}
        entries.append((one, asked, operators, place))
    return entries


def stored_profile(entries):
    return stored(entries, schedule=Schedule(rounds=1, repeats=2, sets_aside=True), is_profile=True)


def report_of(entries):
    return Report(analyse(stored_profile(entries)))
