"""A server's backend, asked in this process."""

from ovbench.features.servers.backend import ServerBackend
from ovbench.schema.address import SERVER_DEVICE
from ovbench.schema.case import Case, Message, Prompt, Workload
from ovbench.schema.model import ModelInfo


def backend_at(url, **settings):
    model = ModelInfo(source=url, name="served", format="server")
    return ServerBackend(Case(label="served", model=model, device=SERVER_DEVICE, **settings))


def workload(question="Where is the Louvre?", **settings):
    return Workload(prompt=Prompt(id="p1", turns=(question,)), **{"max_new_tokens": 16, **settings})


def prepare(backend, asked):
    return backend.prepare(asked, [Message(role="user", content=asked.prompt.turns[0])])


def ask(backend, sink=None, **settings):
    asked = workload(**settings)
    return backend.generate(asked, prepare(backend, asked), sink)
