"""Keep credentials out of everything that is shown or stored."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import parse_qsl, unquote

HIDDEN = "<hidden>"
# A password may hold a slash or an @ that nobody escaped, so the login reaches to the last @.
_LOGIN = re.compile(r"(?<=://)([^/]*:.*|[^/]*)@", re.DOTALL)
_URL = re.compile(r"\w+://[^\s'\"]+")
_SECRET_NAME = re.compile("secret|token|passw|key|credential|connection_string", re.IGNORECASE)
_SIGNED = re.compile(r"(?i)\b((?:signature|sig|credential|[\w-]*(?:token|accesskeyid))=|bearer )[^\s&,'\"]+")
_AWS_KEY_ID = re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b")
# Shorter values of variables are switches and numbers, and hiding those would garble every message.
_SHORTEST_SECRET = 6


def redact(url: str | os.PathLike) -> str:
    """`url` without its login and its query. A path stays as it is."""
    url = os.fspath(url)
    return _LOGIN.sub("", url).partition("?")[0] if "://" in url else url


def login_of(url: str) -> tuple[str, str] | None:
    """The user and the password in `url`, as they are written there."""
    match = _LOGIN.search(url)
    user, _, password = match[1].partition(":") if match else ("", "", "")
    return (user, password) if match else None


def secrets_in_url(url: str) -> list[str]:
    query = _LOGIN.sub("", url).partition("?")[2]
    values = [value for _, value in parse_qsl(query) if len(value) >= _SHORTEST_SECRET]
    return [form for secret in (*(login_of(url) or ()), query, *values) for form in (secret, unquote(secret))]


def secrets_in_options(options: Mapping) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in_options(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(str(name)):
            yield value


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """A library's message as one line, without `secrets`, the environment's secrets, or what looks like one."""
    for secret in sorted({*secrets, *secrets_in_options(os.environ)} - {""}, key=len, reverse=True):
        whole_word = len(secret) < _SHORTEST_SECRET
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)" if whole_word else re.escape(secret), HIDDEN, text)
    text = _URL.sub(lambda match: redact(match[0]), text)
    text = _AWS_KEY_ID.sub(HIDDEN, _SIGNED.sub(rf"\1{HIDDEN}", text))
    return " ".join(text.split())[:500]
