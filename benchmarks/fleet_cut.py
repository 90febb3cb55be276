"""Is each trial stored once, though a host's link goes down in mid-sweep?

It needs Linux, root and iproute2. The fleet runs with TLS, in network namespaces that lead nowhere else.
"""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import cyclopts

from benchmarks.common import OVBENCH, PROMPT, SMOL, exported, judged
from ovbench.store.reader import RUN_FILE, read_store

ADDRESSES = {"lab": "10.0.0.1", "a": "10.0.0.2", "b": "10.0.0.3"}
SCHEDULER, TLS = f"{ADDRESSES['lab']}:8786", ("--tls", "keys")
PROMPTS, ROUNDS, REPEATS = [PROMPT, "Why does dough rise?"], 3, 6
# A dead connection ends after 30 s, the scheduler's time to live is 60 s, and so is --wait.
BRIEF_S, LONG_S, PATIENCE_S = 10, 70, 300


def namespace(machine: str) -> str:
    return f"ovbench-{os.getpid()}-{machine}"


def ip(machine: str, words: str) -> None:
    subprocess.run(["ip", "-n", namespace(machine), *words.split()], check=True)


@contextlib.contextmanager
def network() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for machine, address in ADDRESSES.items():
            subprocess.run(["ip", "netns", "add", namespace(machine)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace(machine)])
            if machine == "lab":
                ip(machine, "link add eth0 type bridge")
            else:
                ip("lab", f"link add to-{machine} type veth peer name eth0 netns {namespace(machine)}")
                ip("lab", f"link set to-{machine} master eth0 up")
            for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(machine, words)
        yield


@contextlib.contextmanager
def cut_off(machine: str) -> Iterator[None]:
    ip(machine, "link set eth0 down")
    yield
    ip(machine, "link set eth0 up")


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the fleet is stuck"
        time.sleep(0.2)


def measured(out: Path) -> list[tuple[str, str, int, int]]:
    """The host, prompt, round and repeat of each trial so far."""
    if not (out / RUN_FILE).exists():
        return []
    stored = read_store(out)
    hosts, workloads = stored.record.hosts, stored.record.workloads
    return [
        (hosts[trial.host_id].name, workloads[trial.workload_id].prompt.turns[0], trial.round, trial.repeat)
        for trial in stored.trials
        if trial.phase == "measured"
    ]


def sweep_with_cuts(folder: Path, stack: contextlib.ExitStack) -> bool:
    def start(machine: str, *words: str) -> subprocess.Popen[bytes]:
        command = ["ip", "netns", "exec", namespace(machine), *OVBENCH, *words, *TLS]
        own = {"OVBENCH_CACHE": str(folder / machine), "PYTHONPATH": str(Path(__file__).parents[1])}
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | own))
        stack.callback(process.kill)
        return process

    def join(machine: str) -> subprocess.Popen[bytes]:
        return start(machine, "fleet", "join", SCHEDULER, "--name", machine)

    def trials_of_b() -> int:
        return sum(host == "b" for host, *_ in measured(folder / "out"))

    def let_b_measure() -> None:
        before = trials_of_b()
        wait_until(lambda: trials_of_b() >= before + 3)

    subprocess.run([*OVBENCH, "fleet", "certificates", "keys"], cwd=folder, check=True)
    start("lab", "fleet", "scheduler", "0.0.0.0:8786")
    _, host = join("a"), join("b")
    command = ("sweep", "plan.toml", "--scheduler", SCHEDULER, "--hosts", "2", "--out", "out")
    sweep = start("lab", *command)

    let_b_measure()
    with cut_off("b"):
        time.sleep(BRIEF_S)
    let_b_measure()
    met = judged(f"cut for {BRIEF_S} s", "the host stays in the fleet", host.poll() is None)

    let_b_measure()
    with cut_off("b"):
        time.sleep(LONG_S)
    met &= judged(f"cut for {LONG_S} s", "the host ends, to be joined again", host.poll() == 1)
    host.wait(PATIENCE_S)
    host = join("b")

    let_b_measure()
    with cut_off("b"):
        met &= judged("cut for longer than --wait", "the sweep fails", sweep.wait(PATIENCE_S) == 1)
    host.wait(PATIENCE_S)
    join("b")
    sweep = start("lab", *command, "--resume")
    return judged("--resume", "the sweep ends well", sweep.wait(PATIENCE_S) == 0) and met


def each_trial_once(out: Path) -> bool:
    found = Counter(measured(out))
    wanted = Counter(itertools.product("ab", PROMPTS, range(1, ROUNDS + 1), range(1, REPEATS + 1)))
    lost, doubled = (wanted - found).total(), (found - wanted).total()
    figure = f"{found.total()} of {wanted.total()}, {lost} lost, {doubled} doubled"
    return judged("trials stored", figure, found == wanted)


def main(model: str = SMOL) -> int:
    # The pauses spread the trials over all the cuts.
    plan = {"models": [str(exported(model).path)], "prompt": PROMPTS, "mode": "fixed", "max_new_tokens": 8}
    plan |= {"rounds": ROUNDS, "repeats": REPEATS, "cooldown": 1.5}
    with tempfile.TemporaryDirectory() as temporary, network(), contextlib.ExitStack() as stack:
        folder = Path(temporary)
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in plan.items())
        (folder / "plan.toml").write_text("".join(lines), encoding="utf-8")
        met = sweep_with_cuts(folder, stack)
        return 0 if each_trial_once(folder / "out") and met else 1


if __name__ == "__main__":
    cyclopts.run(main)
