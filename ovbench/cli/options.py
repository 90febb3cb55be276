"""The groups of options that several commands share.

Each class is one section of --help, with its title and its position there. `option_group` fills an empty
class with the options of a Plan that schema/options.py declares. The docstring of a field is its help text.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ovbench.cli.option_group import help_section, option_group
from ovbench.schema import options as declared
from ovbench.schema.options import Option

MODEL_HELP = (
    "A Hugging Face id or folder, an OpenVINO IR folder, a .gguf file, or a server's http(s):// address. "
    "LABEL=MODEL names it in reports."
)
command_line: ContextVar[tuple[str, ...]] = ContextVar("command_line")
"""The command as it was typed, which a result stores."""


@option_group("Prompts", 1, declared.PROMPTS)
class PromptOptions: ...


@option_group("Other inputs", 2, declared.MEDIA)
class MediaOptions: ...


@option_group("Template", 2, declared.TEMPLATE)
class TemplateOptions: ...


@option_group("Generation", 3, declared.DECODING)
class DecodingOptions: ...


@option_group("Length and form", 4, declared.LENGTH)
class LengthOptions: ...


@option_group("Model and device", 5, declared.MODEL)
class ModelOptions: ...


@option_group("Runtime features", 6, declared.RUNTIME)
class RuntimeOptions: ...


@option_group("Measuring", 7, declared.MEASURING)
class MeasureOptions: ...


@option_group("Sustained speed", 7, declared.DURATION)
class DurationOptions: ...


# For `ovbench quality`.
@option_group("Quality", 7, declared.SCORING)
class QualityOptions: ...


# For commands that time the cases, and score their quality too when asked.
@option_group("Quality", 7, declared.QUALITY)
class QualityBesideSpeed: ...


@option_group("Files", 8, declared.FILES)
class FileOptions: ...


@help_section("Output", 9)
@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "Write exactly this folder (default results/<time>-<name>)."
    json: bool = False
    "Print one JSON object, and nothing else, on stdout."


@help_section("Table", 9)
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    columns: Annotated[str | None, Parameter(metavar="KEY,...")] = None
    "The keys of a row that the overview and the workbook show. Later reports remember them."
    verbose: bool = False
    "Print every table, answer and finding, as the page has them."


@help_section("Planning", 8)
@dataclass(frozen=True, kw_only=True)
class PlanningOptions:
    dry_run: bool = False
    "List the cases with a time estimate, and run nothing."
    resume: bool = False
    "Finish the run in --out: measure only what it lacks."


@help_section("Fleet", 8)
@dataclass(frozen=True, kw_only=True)
class TrustOptions:
    tls: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "A folder from `ovbench fleet certificates`. Without it, a fleet is for one user on one machine."
    insecure: bool = False
    "Do without TLS. Whoever reaches the scheduler can run any program on every host."


_FLEET = (
    Option(
        "hosts", "Start once so many hosts have joined (default 1). Later ones take part too.", metavar="N"
    ),
    Option(
        "wait", "How long to wait for those, and for a lost host to come back (default 60s).", metavar="TIME"
    ),
    Option(
        "share",
        "Identical hosts divide the cases by these axes, such as model. "
        "Those that agree in them stay together.",
        metavar="AXIS",
        is_list=True,
    ),
)


@option_group("Fleet", 8, _FLEET)
class FleetOptions(TrustOptions):
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    "Run on every host that has joined this scheduler: see `ovbench fleet`."
