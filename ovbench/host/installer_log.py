"""What is shown of the output of pip or uv.

start.py uses this before anything is installed, so it imports only the standard library.
"""

import os
import re
from pathlib import PureWindowsPath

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
    secrets = set()
    for word in (*output.split(), *proxies):
        # A parser's error can quote a part of a login alone, as the port that it took it for.
        secrets.update(re.split("[:/?#@]", _login_in(word)))
    secrets.discard("")
    if not secrets:
        return output
    longest_first = sorted(secrets, key=len, reverse=True)
    any_secret = "|".join(map(re.escape, longest_first))
    return re.sub(rf"(?<![A-Za-z0-9])(?:{any_secret})(?![A-Za-z0-9])", "***", output)


def _login_in(word: str) -> str:
    """Return what stands between an address's scheme and its host, or "" if the word has no login."""
    before_host, _, _ = word.rpartition("@")
    login = before_host.split("://", 1)[-1].lstrip("'\"`(")
    # A path of any system can hold an @ too, as Homebrew's python@3.11 does.
    is_path = bool(PureWindowsPath(login).root)
    return "" if is_path else login
