"""Ranges on flags: uniform(LOW,HIGH), loguniform(LOW,HIGH) and choice(A,B,...)."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_e2e.core import schedules, settings
from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, unknown

KINDS = ("uniform", "loguniform", "choice")
_FORMS = "Write 'uniform(LOW,HIGH)', 'loguniform(LOW,HIGH)' or 'choice(A,B,...)'"
# These may hold brackets.
_FREE_TEXT = ("run_dir", "init_from", "demonstrations", "storage", "study", "label")


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a search or a population may give a flag, or an episode an env parameter."""

    name: str
    kind: str
    values: tuple[Any, ...]  # The choices, or the two bounds, as JSON.

    @property
    def is_integer(self) -> bool:
        return isinstance(self.values[0], int)

    def __str__(self) -> str:
        return f"{self.kind}({','.join(map(settings.text_of, self.values))})"

    def at(self, position: float) -> Any:
        """The value at a position from 0 to 1, on the range's own scale."""
        if self.kind == "choice":
            return self.values[min(int(position * len(self.values)), len(self.values) - 1)]
        low, high = self.values
        value = (
            low * (high / low) ** position
            if self.kind == "loguniform"
            else low + position * (high - low)
        )
        return round(value) if self.is_integer else min(max(value, low), high)

    def position_of(self, value: float) -> float:
        """The inverse of `at`, for numbers."""
        if self.kind == "choice":
            gaps = [abs(value - choice) for choice in self.values]
            return (gaps.index(min(gaps)) + 0.5) / len(gaps)
        low, high = self.values
        if self.kind == "loguniform":
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)


def split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The text of each range, and the other arguments. Of two for one flag, the later wins."""
    found: dict[str, str] = {}
    rest: list[str] = []
    for argument in arguments:
        if _is_range(argument) and rest and re.fullmatch(r"--?\w+", rest[-1]):
            argument = f"{rest.pop()}={argument}"
        name, _, value = argument.lstrip("-").partition("=")
        if not argument.startswith("-"):
            rest.append(argument)
        elif _is_range(value) and (name not in _FREE_TEXT or value.startswith(KINDS)):
            found[name] = value.strip()
            rest = [other for other in rest if not other.startswith(f"--{name}=")]
        else:
            found.pop(name, None)
            rest.append(argument)
    return found, rest


def _is_range(text: str) -> bool:
    """A name and a bracket, unless they begin a path such as `envs (old)/orbit.py:Orbit`."""
    after = text.rpartition(")")[2] if ")" in text else ""
    is_call = re.match(r"\s*[A-Za-z_]+\s*\(", text) is not None
    return is_call and ".py:" not in after and not schedules.is_schedule(text)


def parse(setting: Setting, text: str) -> Range:
    def bad(why: str) -> UsageError:
        return UsageError(f"--{setting.name}={text}: {why}.")

    match = re.fullmatch(r"(\w+)\s*\((.*)\)", text, re.S)
    if not match:
        raise bad(f"the bracket is not closed at the end. {_FORMS}")
    kind, items = match[1].lower(), _items(match[2])
    if kind not in KINDS:
        raise bad(f"{unknown('range', kind, KINDS)} {_FORMS}")
    if not all(items):
        raise bad(f"{'a value is missing' if any(items) else 'the range is empty'}. {_FORMS}")
    if kind != "choice" and setting.kind not in (int, float):
        raise bad("this flag is not a number, so list its values with choice(...)")
    if kind != "choice" and len(items) != 2:
        raise bad("give two bounds, with a point for decimals")
    values = tuple(_value(setting, item) for item in items)
    if kind == "choice":
        if any(value in values[:i] for i, value in enumerate(values)):
            raise bad("a value is listed twice. Write layer sizes as 64x64, decimals with a point")
    elif any(map(schedules.is_schedule, values)):
        raise bad("a schedule cannot be a bound. List schedules with choice(...)")
    elif None in values or values[0] >= values[1]:
        raise bad("the range is empty; the first bound must be below the second")
    elif kind == "loguniform" and values[0] <= 0:
        raise bad("the bounds of loguniform must be above zero")
    return Range(setting.name, kind, values)


def parse_all(described: Mapping[str, Setting], texts: Mapping[str, str]) -> dict[str, Range]:
    return {name: parse(described[name], texts[name]) for name in sorted(texts)}


def texts_of(ranges: Mapping[str, Range]) -> dict[str, str]:
    """The inverse of `parse_all`."""
    return {name: str(allowed) for name, allowed in ranges.items()}


def _items(text: str) -> list[str]:
    """Split at the commas outside brackets and JSON strings."""
    items, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.S):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [re.sub(r"""^(['"])(.*)\1$""", r"\2", item.strip()) for item in items]


def _value(setting: Setting, text: str) -> Any:
    if setting.kind == tuple[int, ...]:
        return "x".join(map(str, setting.read(text.strip("[]()")) or ()))
    value = setting.read(text)
    if isinstance(value, tuple):
        raise UsageError(f"--{setting.name}: {text} is not one value.")
    return usercode.absolute(value) if isinstance(value, str) else settings.to_json(value)
