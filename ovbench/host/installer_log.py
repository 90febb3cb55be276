"""What is shown of the output of pip or uv.

start.py uses this before anything is installed, so it needs only the standard library.
"""

import os
from pathlib import PureWindowsPath

from ovbench.host.masking import login_in, login_pieces, masked

_SHOWN_LINES = 15


def ending(output: str) -> str:
    """Return an installer's last lines, which say why it failed, with *** for any login."""
    lines = without_logins(output).strip().splitlines()
    return "\n".join(lines[-_SHOWN_LINES:])


def without_logins(output: str) -> str:
    """Replace the logins of indexes and proxies with ***.

    pip and uv hide a login only in an address that they can parse. They quote any other as it is, such as
    one without a scheme, or with a / in its password. It may come from their own settings files, so the
    logins are looked for in the output itself.
    """
    proxies = [address for name, address in os.environ.items() if name.lower().endswith("_proxy")]
    secrets = []
    for word in (*output.split(), *proxies):
        login = login_in(word).lstrip("'\"`(")
        # A path of any system can hold an @ too, as Homebrew's python@3.11 does.
        if not PureWindowsPath(login).root:
            secrets += login_pieces(login)
    return masked(output, secrets)
