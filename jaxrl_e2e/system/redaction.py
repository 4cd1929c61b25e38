"""Recognises passwords and tokens, and keeps them out of all that is printed, logged or shared.

A value is *plainly* a secret by its name or its form. More is hidden than that, in case.
"""

import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from typing import Any

HIDDEN = "***"
REFERENCE = r"\$\{[A-Za-z_]\w*\}"  # To an environment variable. It stands in for a secret.
_PASSWORD = r"pass_?(?:word|wd|phrase)|pwd"
_KEY = r"(?:api|access|account|auth|encryption|licen[cs]e|private|secret|signing)[_-]?key"

# Names, in lower case with _ between their words, and without digits.
_PLAIN_NAME = re.compile(
    rf"{_PASSWORD}|(^|_)pw$|credential|authorization|{_KEY}|(client|api|app|shared)_?secret"
    r"|(api|access|auth|bearer|refresh|session|security)_?token"
)
_DOUBTFUL_NAME = re.compile(r"(token|secret|cookie|signature|(^|_)(auth|pass))(_?(value|str))?$")
_HARMLESS_NAME = re.compile(
    r"_(file|path|dir|env|var|name|length|size|type)$"
    r"|(^|_)(goal|target|start|stop|end|bos|eos|pad|mask|unk|sep|player|empty)_token$"
)
_WORDS = re.compile(r"[A-Za-z]{1,12}([_ ]([A-Za-z]{1,12}|\d{1,3}))*|.{0,5}")  # Not a random string.

# Within a text. In each pattern the second group is the secret.
_IN_TEXT = (
    rf"(?i:{_PASSWORD}|secret|token|credentials?|authorization|cookie|signature|{_KEY}"
    r"|(?<![a-z])(?:auth|pass))"
)
_PLAIN_FORMS = [
    re.compile(r"(://[^/:@\s]*:)(\S+)(?=@)"),
    re.compile(r"(://)([^/:@\s]{16,})(?=@)"),
    re.compile(rf"([?&](?:[\w.-]*{_IN_TEXT}|key|sig)(?:=|%3D))([^&\s\"']{{6,}})"),
    re.compile(rf"(?i)((?:{_PASSWORD}|{_KEY})\d*(?:=|%3D))([^\s&;,\"']+)"),
    re.compile(r"(\b(?:Bearer|Basic) )((?=\S*[\d_=-])[\w.~+/=-]{8,})"),
    re.compile(
        r"\b()((?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abp]-|AKIA)(?=\S*\d)[\w-]{16,})"
    ),
    re.compile(r"(?s)(PRIVATE KEY-----\s)(.+)"),
]
_DOUBTFUL_FORMS = [
    re.compile(r"(://)([^/:@\s]+)(?=@)"),
    re.compile(r"(\b(?:Bearer|Basic) )([\w.~+/=-]{8,})"),
    re.compile(rf"({_IN_TEXT}[_\d]*[\"']?\s*[:=]\s*)(\"[^\"]*\"|'[^']*')"),
    re.compile(rf"({_IN_TEXT}=)([^\s&;,\"']+)"),
]
_SHORTEST = 6  # A shorter secret could be an ordinary word, so it is hidden only beside its key.

_known: set[str] = set()


def redact(value: Any, only_plain: bool = False) -> Any:
    """A copy of a text or JSON value with its secrets hidden.

    Each secret is remembered, and from then on hidden wherever it appears, as in a traceback.

    Args:
        value: A text, or any nest of dicts and lists.
        only_plain: Whether to leave what is not plainly a secret.
    """

    def hide(name: str, x: Any) -> Any:
        words = _words_of(name)
        if type(x) is int and re.search(rf"({_PASSWORD})$", words):
            x = str(x)
        if not isinstance(x, str):
            return x
        if _is_named_secret(words, x, only_plain):
            return _remember(x)
        for pattern in _PLAIN_FORMS + ([] if only_plain else _DOUBTFUL_FORMS):
            x = pattern.sub(_hide_match, x)
        return x if only_plain else hide_known(x)

    return _map_values(hide, value, "")


def _words_of(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def _is_named_secret(words: str, text: str, only_plain: bool) -> bool:
    if not text or _HARMLESS_NAME.search(words) or re.search(REFERENCE, text):
        return False
    if _PLAIN_NAME.search(words):
        return not (os.sep in text and os.path.isfile(os.path.expanduser(text)))
    return bool(_DOUBTFUL_NAME.search(words)) and not (only_plain and _WORDS.fullmatch(text))


def _map_values(function: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    """All that stands under a secret's name has that name."""
    if isinstance(value, Mapping):
        is_inherited = _is_named_secret(_words_of(name), HIDDEN, only_plain=False)
        return {
            key: _map_values(function, x, f"{key}_{name}" if is_inherited else str(key))
            for key, x in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_values(function, x, name) for x in value]
    return function(name, value)


def with_plain_secrets(values: Mapping[str, Any]) -> list[str]:
    """The keys of those JSON values that hold what is plainly a secret."""
    hidden = redact(values, only_plain=True)
    return [key for key in values if hidden[key] != values[key] or values[key] == HIDDEN]


def replaces_secrets(old: Any, new: Any, name: str = "") -> bool:
    """Whether two JSON values are equal, but for references where the first has secrets."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() == new.keys():
        return all(replaces_secrets(old[key], new[key], f"{key}_{name}") for key in old)
    is_secret = redact({name: old}) != {name: old}
    return old == new or (is_secret and re.search(REFERENCE, str(new)) is not None)


def known() -> list[str]:
    """The secrets that have been met, for `remember` in a process that must hide them too."""
    return list(_known)


def remember(secrets: Iterable[str]) -> None:
    _known.update(secrets)


def hide_known(text: str) -> str:
    """The text without any secret that has been met."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _hide_match(match: re.Match[str]) -> str:
    if re.search(REFERENCE, match[2]):
        return match[0]
    quote = match[2][0] if match[2].startswith(("'", '"')) else ""
    return match[1] + quote + _remember(match[2].strip(quote)) + quote


def _remember(secret: str) -> str:
    forms = secret, urllib.parse.unquote(secret), secret.removeprefix("Bearer ")
    remember(form for form in forms if len(form) >= _SHORTEST)
    return HIDDEN
