"""Checks addresses and tokens before a library sees them, since a library's error quotes them."""

import re
from urllib.parse import unquote, urlsplit

SECRET_WORDS = "password|passcode|secret|token"

_SECRET_OPTION = re.compile(rf"({SECRET_WORDS}|^code)$")
_ADDRESS_OPTION = re.compile(r"(_url|endpoint|endpoint_override)$")


def is_secret(option: str) -> bool:
    return bool(_SECRET_OPTION.search(option))


def is_address(option: str) -> bool:
    return bool(_ADDRESS_OPTION.search(option))


def check_token(token: str) -> str:
    """Return a token without the white space around it, if an HTTP header can carry it."""
    token = token.strip()
    if "\n" in token or "\r" in token:
        raise ValueError("it has more than one line")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("it has a character that is not printable ASCII, such as a curly quote")
    return token


def check_address(address: str) -> None:
    """Raise ValueError, without quoting the address, unless every parser will split it alike."""
    try:
        parts = urlsplit(address)
        is_valid = (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and address.isprintable()
            and not re.search(r"[\s\\]", address)
            and "@" not in parts.path + parts.query + parts.fragment
            and unquote(parts.netloc.rpartition("@")[0]).isascii()
        )
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            "it is not an address of the form https://HOST:PORT/PATH, with any special character "
            "of a user or password percent-encoded"
        )


def secrets_in(address: str) -> list[str]:
    """Return the parts of a valid address that can be credentials."""
    parts = urlsplit(address)
    password = parts.password or parts.username or ""
    return [password, unquote(password), parts.query]
