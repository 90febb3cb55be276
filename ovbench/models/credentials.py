"""Keep the Hub token, and the logins of mirrors and proxies, out of what libraries print."""

import base64
import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from huggingface_hub.constants import HF_TOKEN_PATH

from ovbench.host.masking import login_in, login_pieces, masked


def without_credentials(text: str) -> str:
    """Replace the Hub token and the logins of mirrors and proxies in a text with ***."""
    return masked(text, [*_tokens(), *_logins()])


def _tokens() -> list[str]:
    # Not huggingface_hub's get_token, which can go online.
    tokens = [os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")]
    with contextlib.suppress(OSError, ValueError):
        tokens.append(Path(HF_TOKEN_PATH).read_text(encoding="utf-8"))
    return [re.sub(r"[\r\n]", "", token).strip() for token in tokens]


def _logins() -> list[str]:
    """List the user names and passwords in the addresses of the Hub's mirror and of proxies."""
    spellings = []
    for variable, address in os.environ.items():
        if variable == "HF_ENDPOINT" or variable.lower().endswith("_proxy"):
            spellings += _login_spellings(login_in(address))
    return spellings


def _login_spellings(login: str) -> list[str]:
    """List NAME:PASSWORD in the pieces and spellings that an address parser or a server may quote."""
    pieces = login_pieces(login)
    decoded = [unquote(piece) for piece in pieces]
    in_urls = [quote(piece, safe="%!$&'()*+,") for piece in pieces]
    in_header = base64.b64encode(os.fsencode(unquote(login))).decode()
    return [*pieces, *decoded, *in_urls, in_header]
