"""Where a measurement was made."""

from ovbench.schema.base import Frozen, content_id


class Limits(Frozen):
    """The most that `ovbench devices --probe` got out of one device."""

    device: str
    threads: int | None = None
    bandwidth_gb_s: float
    float_gflop_s: float
    """In the precision that the device infers in."""
    quantized_gflop_s: float
    """With 8-bit weights, which some devices multiply as integers."""
    cache_bytes: int | None = None
    """Of the last level."""
    measured_at: str
    disturbed: bool = False
    """Other work ran meanwhile, so these may be too low."""


class Host(Frozen):
    """Of another tool's result, little or nothing may be known."""

    name: str
    os: str | None = None
    architecture: str | None = None
    cpu: str | None = None
    physical_cores: int | None = None
    logical_cores: int | None = None
    usable_cores: int | None = None
    """Logical cores that this process may run on."""
    memory_mb: int | None = None
    instruction_sets: tuple[str, ...] = ()
    """Those that decide the speed of inference."""
    power_plan: str | None = None
    """Or on Linux the frequency governor."""
    limits: tuple[Limits, ...] = ()

    @property
    def id(self) -> str:
        # The memory that a kernel reports can move by a few megabytes between boots.
        same_machine = self.model_dump(exclude={"memory_mb", "instruction_sets", "power_plan", "limits"})
        return content_id(same_machine, round((self.memory_mb or 0) / 1024))


class Device(Frozen):
    name: str
    """As OpenVINO spells it: CPU, GPU.1, NPU."""
    full_name: str | None = None
    plugin_version: str | None = None
    driver: str | None = None
    memory_mb: int | None = None
    capabilities: tuple[str, ...] = ()


class Environment(Frozen):
    """The Python installation that a worker runs in, and the devices that it sees."""

    versions: dict[str, str]
    devices: tuple[Device, ...] = ()
    variables: dict[str, str] = {}
    """Environment variables that are known to change speed."""

    @property
    def id(self) -> str:
        return content_id(self)
