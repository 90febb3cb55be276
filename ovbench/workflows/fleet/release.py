"""What has to be the same on every machine of a fleet."""

import platform
from importlib import metadata
from pathlib import Path

from ovbench.analysis.differences import differing
from ovbench.schema.base import content_id
from ovbench.schema.errors import InputError
from ovbench.schema.version import __version__


def own_release() -> dict[str, str]:
    """Two checkouts with one version number may still measure differently, so the source counts too."""
    package = Path(__file__).parents[2]
    # Read as text, which hides the line ends of a checkout on Windows.
    source = {
        path.relative_to(package).as_posix(): path.read_text(encoding="utf-8")
        for path in package.rglob("*.py")
    }
    return {
        "ovbench": f"{__version__} (source {content_id(source)})",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{library: metadata.version(library) for library in ("dask", "distributed")},
    }


def require_same_release(theirs: dict[str, str], ours: dict[str, str], who: str) -> None:
    if found := differing(theirs, ours):
        listed = "; ".join(f"{what} {there}, not {here}" for what, (there, here) in found.items())
        raise InputError(
            f"{who} has other versions than this machine: {listed}.",
            "Install the same on every machine, then start the scheduler and join the hosts again.",
        )
