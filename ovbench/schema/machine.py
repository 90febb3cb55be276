"""Where a measurement was made: the machine, its devices and the Python installation."""

from ovbench.schema.base import Frozen, content_id


class Limits(Frozen):
    """The peak memory bandwidth and arithmetic speed that `ovbench devices --probe` measured on a device."""

    device: str
    threads: int | None = None
    bandwidth_gb_s: float
    float_gflop_s: float
    """The speed of arithmetic in the precision that the device infers in."""
    quantized_gflop_s: float
    """The speed of arithmetic with 8-bit weights, which some devices multiply as integers."""
    cache_bytes: int | None = None
    """The size of the last-level cache."""
    measured_at: str
    disturbed: bool = False
    """Whether other work ran meanwhile, so that these figures may be too low."""


class Host(Frozen):
    """A machine. Little or nothing may be known of it where a result comes from another tool."""

    name: str
    os: str | None = None
    architecture: str | None = None
    cpu: str | None = None
    physical_cores: int | None = None
    logical_cores: int | None = None
    usable_cores: int | None = None
    """The number of logical cores that this process may run on."""
    memory_mb: int | None = None
    instruction_sets: tuple[str, ...] = ()
    """The CPU's instruction sets that decide the speed of inference."""
    power_plan: str | None = None
    """The power plan, or on Linux the frequency governor."""
    limits: tuple[Limits, ...] = ()

    @property
    def id(self) -> str:
        """An id that is the same for the same machine, whatever its power plan and its probed limits."""
        lasting_facts = self.model_dump(exclude={"memory_mb", "instruction_sets", "power_plan", "limits"})
        # The memory that a kernel reports can move by a few megabytes between boots.
        memory_gb = round((self.memory_mb or 0) / 1024)
        return content_id(lasting_facts, memory_gb)


class Device(Frozen):
    name: str
    """The name as OpenVINO spells it: CPU, GPU.1, NPU."""
    full_name: str | None = None
    plugin_version: str | None = None
    driver: str | None = None
    memory_mb: int | None = None
    capabilities: tuple[str, ...] = ()


class Environment(Frozen):
    """The Python installation that a worker runs in, and the devices that it sees."""

    versions: dict[str, str]
    """The version of each package that matters, by its name."""
    devices: tuple[Device, ...] = ()
    variables: dict[str, str] = {}
    """Environment variables that are known to change speed."""

    @property
    def id(self) -> str:
        return content_id(self)
