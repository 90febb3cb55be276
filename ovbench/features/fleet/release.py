"""Check that all machines of a fleet have the same ovbench, Python and Dask."""

import platform
from importlib import metadata
from pathlib import Path

from ovbench.analysis.differences import differing_facts
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.version import __version__


def own_release() -> dict[str, str]:
    """Return this machine's versions of ovbench, Python and Dask, by name.

    Two checkouts with one version number may still measure differently, so the version of ovbench includes
    a hash of its source.
    """
    package = Path(__file__).parents[2]
    source = {}
    for path in package.rglob("*.py"):
        name = path.relative_to(package).as_posix()
        # Read as text, which hides the line ends of a checkout on Windows.
        source[name] = path.read_text(encoding="utf-8")
    major, minor, _ = platform.python_version_tuple()
    return {
        "ovbench": f"{__version__} (source {content_id(source)})",
        "Python": f"{major}.{minor}",
        "dask": metadata.version("dask"),
        "distributed": metadata.version("distributed"),
    }


def require_same_release(remote: dict[str, str], local: dict[str, str], who: str) -> None:
    """Raise InputError if the versions differ. `who` names the remote side, such as "the scheduler"."""
    differences = []
    for name, (remote_version, local_version) in differing_facts(remote, local).items():
        differences.append(f"{name} {remote_version}, not {local_version}")
    if differences:
        raise InputError(
            f"{who} has other versions than this machine: {'; '.join(differences)}.",
            "Install the same on every machine, then start the scheduler and join the hosts again.",
        )
