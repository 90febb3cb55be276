"""What a backend says about itself."""

from ovbench.schema.base import Frozen
from ovbench.schema.case import Scalar


class Description(Frozen):
    """What really runs, as the runtime reports it."""

    backend: str
    execution_devices: tuple[str, ...] = ()
    attention: str | None = None
    fallback_reason: str | None = None
    """Why the attention backend is not the preferred one."""
    threads: int | None = None
    prefix_cache: bool = False
    chat_template: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    """The tokenizer's. What ends a generation is `stop_token_ids`."""
    stop_token_ids: tuple[int, ...] = ()
    requested: dict[str, Scalar] = {}
    effective: dict[str, str] = {}
    compile_cache_hit: bool | None = None
