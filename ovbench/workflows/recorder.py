"""Stamps trials with where they ran, and hands them to the store."""

from ovbench.host.machine import describe_host
from ovbench.schema.machine import Environment
from ovbench.schema.record import Process
from ovbench.schema.trial import Trial
from ovbench.store.writer import ResultWriter


class Recorder:
    def __init__(self, writer: ResultWriter, environment: Environment) -> None:
        host = describe_host()
        self._writer = writer
        self._where = {"host_id": host.id, "environment_id": environment.id}
        self.failed = False
        record = writer.record
        writer.update(
            hosts=record.hosts | {host.id: host},
            environments=record.environments | {environment.id: environment},
        )

    def process(self, process_id: str, process: Process) -> None:
        self._writer.update(processes=self._writer.record.processes | {process_id: process})

    def trial(self, **fields: object) -> None:
        trial = Trial.model_validate(self._where | fields)
        self.failed = self.failed or trial.payload.kind == "failure"
        self._writer.append(trial)
