"""Stamps trials with where they ran, hands them to the store, and knows which ones it has."""

from collections.abc import Iterable

from ovbench.measure.bench import LoadTested, Measured, Watched
from ovbench.schema.quality import Score
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure, Trial, standing_failures
from ovbench.store.writer import Writer


class Recorder:
    def __init__(
        self, writer: Writer, host_id: str, earlier: Iterable[Trial] = (), *, retry: bool = False
    ) -> None:
        """With `retry`, an earlier failure stays on record, but leaves its slot open."""
        self.writer = writer
        self._host_id = host_id
        self._trials: list[Trial] = []
        self._kinds: dict[tuple[str, str, int, int, int], str] = {}
        for trial in earlier:
            self._remember(trial)
        if retry:
            self._kinds = {slot: kind for slot, kind in self._kinds.items() if kind != "failure"}

    @property
    def stored(self) -> Stored:
        return Stored(self.writer.record, tuple(self._trials))

    @property
    def any_failed(self) -> bool:
        return bool(standing_failures(self._trials))

    def add(self, outcome: Measured | LoadTested | Failure | Score, **fields: object) -> Trial:
        if isinstance(outcome, Watched):
            fields |= {
                "memory": outcome.memory,
                "contention": outcome.contention,
                "energy_j": outcome.energy_j,
            }
        payload: object = outcome.generation if isinstance(outcome, Measured) else outcome
        payload = outcome.test if isinstance(outcome, LoadTested) else payload
        trial = Trial.model_validate({"host_id": self._host_id, "payload": payload, **fields})
        self.writer.append(trial)
        self._remember(trial)
        return trial

    def kind(self, case_id: str, workload_id: str, round_number: int, repeat: int, turn: int) -> str | None:
        """What is stored for one measured trial, or None."""
        return self._kinds.get((case_id, workload_id, round_number, repeat, turn))

    def _remember(self, trial: Trial) -> None:
        self._trials.append(trial)
        if trial.phase == "measured":
            self._kinds[trial.case_id, trial.workload_id, trial.round, trial.repeat, trial.turn] = (
                trial.payload.kind
            )
