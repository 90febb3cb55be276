"""Does each family export, run in both modes, and give transformers' tokens? On tiny random models."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cyclopts

from benchmarks.common import OVBENCH, PROMPT, judged
from ovbench.host.children import NO_TELEMETRY
from ovbench.models.disk import cache_root
from ovbench.schema.trial import Generation
from ovbench.store.reader import read_store
from tests.families import KINDS, greedy_ids, tiny_family

NEW_TOKENS = 24
AT_F32 = ("--weights", "fp32", "--kv-precision", "f32", "--set", "INFERENCE_PRECISION_HINT=f32")


def table_line(name: str) -> list[str]:
    folder = tiny_family(cache_root(), name)
    asked, expected = greedy_ids(folder, PROMPT, NEW_TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        options = (
            "--attention",
            "PA,SDPA",
            "--max-new-tokens",
            str(NEW_TOKENS),
            "--rounds",
            "1",
            "--repeats",
            "1",
        )
        command = [*OVBENCH, "run", str(folder), "-p", PROMPT, *AT_F32, *options, "--out", str(out), "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if not done.stdout or "rows" not in json.loads(done.stdout):
            return [name, KINDS[name], done.stderr.partition("error: ")[2].partition("\n")[0], "", "", ""]
        stored = read_store(out)
    codes = {finding["code"] for finding in json.loads(done.stdout)["findings"]}
    outcomes: dict[str, list[str]] = {"PA": [], "SDPA": []}
    for trial in (trial for trial in stored.trials if trial.phase == "measured"):
        case, made = stored.record.cases[trial.case_id], trial.payload
        outcome = "fails"
        if isinstance(made, Generation):
            same = len(os.path.commonprefix([made.outputs[0].token_ids or (), tuple(expected)]))  # noqa: RUF071
            outcome = (
                "equal"
                if (made.input_tokens, same) == (len(asked), NEW_TOKENS)
                else f"differs at token {same + 1}"
            )
        if outcome.startswith("differs") and "wrong-positions" in codes:
            outcome += ", and says so"
        outcomes[str(case.properties["ATTENTION_BACKEND"])].append(outcome)
    pipelines = {row["pipeline"] for row in json.loads(done.stdout)["rows"]} - {None}
    cells = [" or ".join(sorted(set(own))) or "refused" for own in outcomes.values()]
    return [name, KINDS[name], case.model.exporter_versions["transformers"], *(pipelines or [""]), *cells]


def main(*names: str) -> int:
    os.environ.update(NO_TELEMETRY)
    print("| Family | Kind | Exported with transformers | Pipeline | PA | SDPA |\n|---|---|---|---|---|---|")
    equal = unsaid = 0
    for name in names or KINDS:
        line = table_line(name)
        equal += "equal" in line[-2:]
        unsaid += sum("differs" in cell and "says so" not in cell for cell in line[-2:])
        print(f"| {' | '.join(line)} |", flush=True)
    enough = judged(
        "families that give transformers' tokens", str(equal), equal >= min(15, len(names or KINDS))
    )
    honest = judged("backends that give other tokens unsaid", str(unsaid), unsaid == 0)
    return int(not (enough and honest))


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
