"""Keep the Hub token, and the logins of mirrors and proxies, out of what libraries print."""

import base64
import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from huggingface_hub.constants import HF_TOKEN_PATH


def without_credentials(text: str) -> str:
    secrets = sorted(filter(None, {*_tokens(), *_logins()}), key=len, reverse=True)
    # As whole words, so that a short one leaves the rest readable.
    either = "|".join(map(re.escape, secrets))
    return re.sub(rf"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])", "***", text) if secrets else text


def _tokens() -> list[str]:
    # Not get_token, which can go online.
    tokens = [os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")]
    with contextlib.suppress(OSError, ValueError):
        tokens.append(Path(HF_TOKEN_PATH).read_text(encoding="utf-8"))
    return [re.sub(r"[\r\n]", "", token).strip() for token in tokens]


def _logins() -> list[str]:
    """Names and passwords, in the pieces and spellings that an address parser or a server may quote."""
    addresses = [
        value
        for name, value in os.environ.items()
        if name == "HF_ENDPOINT" or name.lower().endswith("_proxy")
    ]
    logins = [address.rpartition("@")[0].split("://", 1)[-1] for address in addresses]
    pieces = [piece for login in logins for piece in re.split("[:/?#@]", login)]
    in_urls = [quote(piece, safe="%!$&'()*+,") for piece in pieces]
    in_headers = [base64.b64encode(os.fsencode(unquote(login))).decode() for login in logins]
    return [*pieces, *map(unquote, pieces), *in_urls, *in_headers]
