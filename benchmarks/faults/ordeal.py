"""One fault at one moment: strike, check, give the command again, check."""

import os
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.faults import promises
from benchmarks.faults.harms import Blow, Harm
from benchmarks.faults.promises import Finished, Outcome
from benchmarks.faults.scenes import OUT, Command, Props, Scene, ScoringStage, Step, staged
from ovbench.store.reader import RUN_FILE, TRIALS_FILE

_DRAWS = 20
_SHARE_AT_REST = 0.4
# After these, a child, a download or a chart is at work.
_LONG_STEP = re.compile(r"^start |^write .*(trials\.jsonl|\.incomplete)|^rename .*(run\.json|\.png)")


@dataclass(frozen=True)
class Survived:
    moment: str
    exit_code: int
    failed_trials: int
    lingered_s: float


class Ordeals:
    def __init__(self, props: Props, *, reports: bool = True) -> None:
        self._props = props
        self._reports = reports
        self._rehearsed: dict[Scene, tuple[list[Step], Outcome]] = {}

    def undergo(self, scene: Scene, harm: Harm, seed: str) -> Survived:
        """Raises AssertionError. A blow that meets nothing does not count, and another moment is drawn."""
        steps, whole = self._rehearsal(scene)
        for draw in range(_DRAWS):
            chance = random.Random(f"{seed} {scene.name} {harm.name} {draw}")
            step, share = _moment(steps, harm, chance)
            moment = f"{f'{share:.0%} through' if share else 'before'} step {step.number}"
            with staged(scene, self._props) as stage:
                command = stage.start(report=self._reports and harm.reaches_report)
                moment += f" ({_run_to(command, step.number)})"
                try:
                    survived = _play(harm, Blow(stage, command, share * step.lasts_s, chance), whole)
                except AssertionError as broken:
                    broken.add_note(moment)
                    for each in stage.commands:
                        broken.add_note(f"--- exit code {each.poll()}:\n{each.said[-1500:]}")
                    raise
            if survived:
                return replace(survived, moment=moment)
        raise AssertionError(f"{_DRAWS} blows met nothing")

    def _rehearsal(self, scene: Scene) -> tuple[list[Step], Outcome]:
        if scene not in self._rehearsed:
            with staged(scene, self._props) as stage:
                command = stage.start(report=self._reports)
                steps = list(_steps(stage, command))
                assert command.finish() == 0, command.said
                self._rehearsed[scene] = steps, Outcome.of(stage)
        return self._rehearsed[scene]


def _steps(stage: ScoringStage, command: Command) -> Iterator[Step]:
    number, what = 1, command.next_step()
    while what:
        children, started = frozenset(stage.children()), time.monotonic()
        command.go()
        following, lasts_s = command.next_step(), time.monotonic() - started
        yield Step(number, what, lasts_s, children)
        number, what = number + 1, following


def _moment(steps: list[Step], harm: Harm, chance: random.Random) -> tuple[Step, float]:
    """A step, and how far through it. No time has a say in this, so a seed always gives the same."""
    if harm.from_the_start:
        return steps[0], 0
    # Some are right before a step, where chance would seldom put one.
    at_rest = [step for step in steps if harm.child in (None, *step.children)]
    if at_rest and chance.random() < _SHARE_AT_REST:
        return _one_of(at_rest, chance), 0
    long = [step for step in steps if _LONG_STEP.search(step.what)]
    during = [step for step in long if step in at_rest or step.what == f"start the {harm.child}"]
    return _one_of(during, chance), chance.random()


def _one_of(steps: list[Step], chance: random.Random) -> Step:
    """Each kind is as likely, or else the many steps of downloading would draw nearly all blows."""
    kinds: dict[str, list[Step]] = {}
    for step in steps:
        verb, _, path = step.what.partition(" ")
        kind = (
            verb if verb == "start" else "trial" if path.endswith(TRIALS_FILE) else path.partition(os.sep)[0]
        )
        kinds.setdefault(kind, []).append(step)
    return chance.choice(chance.choice(list(kinds.values())))


def _run_to(command: Command, number: int) -> str:
    for _ in range(number - 1):
        command.next_step()
        command.go()
    return re.sub(r"[0-9a-f.]{40,}", "*.", command.next_step())


def _play(harm: Harm, blow: Blow, whole: Outcome) -> Survived | None:
    stage, command = blow.stage, blow.command
    before = Finished.of(stage)
    if not harm.strike(blow):
        return None
    exit_code = command.finish()
    assert harm.exit_codes is None or exit_code in harm.exit_codes, f"it ended with {exit_code}"
    lingered_s = promises.no_process_is_left(stage)
    promises.it_explains_itself(command)
    promises.nothing_half_made_passes(stage, whole)
    if not harm.removes_exports:
        promises.nothing_is_lost(stage, before)

    before, out = Finished.of(stage), stage.folder / OUT
    resume = ("--resume",) if (out / RUN_FILE).exists() else ()
    # A report begins with the list of its files, or with the draft of that list.
    report_was_begun = any(out.glob("*.ovbench-report*"))
    again = stage.start(*stage.words, *resume, report=report_was_begun)
    again.finish()
    promises.no_process_is_left(stage)
    promises.nothing_is_lost(stage, before)
    promises.nothing_half_made_passes(stage, whole)
    failed = promises.it_is_complete(stage, whole, failures_allowed=harm.failed_trials)
    assert again.returncode == 0, f"the second time it ended with {again.returncode}"
    return Survived("", exit_code, failed, lingered_s)
