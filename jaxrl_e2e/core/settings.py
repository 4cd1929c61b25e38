"""Settings are typed dataclass fields. Flags, keywords and stored values are all read here."""

import dataclasses
import decimal
import functools
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_e2e.core import schedules
from jaxrl_e2e.system import locations, redaction, usercode
from jaxrl_e2e.system.errors import UsageError, unknown

Json = dict[str, Any]  # A JSON object, such as config.json.
Values = dict[str, Any]  # Checked values of settings, by name.
_Owner = typing.TypeVar("_Owner")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAY_BE_IN_BUCKET = ("run_dir", "init_from")
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def setting(
    default: object,
    help: str = "",
    *,
    low: float | None = None,
    high: float | None = None,
    above: float | None = None,
    choices: tuple[str, ...] = (),
    static: bool = False,
    group: str = "",
    path: bool = False,
) -> Any:
    """Declare a field of an agent, which is then also a flag and a keyword of `train`.

    Args:
        default: Its value unless a preset or the user gives another.
        help: Its line in `--help`.
        low: The least value allowed.
        high: The greatest value allowed.
        above: A bound that values must exceed.
        choices: The texts allowed.
        static: For a float that decides a shape or a Python branch. Any other float is traced, and
            so can be swept and take a schedule.
        group: Its heading in `--help`.
        path: Whether it names a file or folder, and so cannot be empty or a URL.

    Returns:
        A `dataclasses.field`.
    """
    bounds = dict(low=low, high=high, above=above, choices=choices)
    rules = dict(help=help, static=static, group=group, path=path, **bounds)
    return dataclasses.field(default=default, metadata={"setting": rules})


@dataclasses.dataclass(frozen=True)
class Setting:
    """One declared field, able to read its value from text or from Python."""

    name: str
    kind: object  # Its type, without `| None`.
    optional: bool
    default: object
    help: str = ""
    low: float | None = None
    high: float | None = None
    above: float | None = None
    choices: tuple[str, ...] = ()
    static: bool = False
    group: str = ""
    path: bool = False

    @property
    def has_default(self) -> bool:
        return self.default is not dataclasses.MISSING

    @property
    def sweepable(self) -> bool:
        return self.kind is float and not self.static

    def read(self, value: object) -> Any:
        """The checked value; for a sweep, a tuple of floats and schedules."""
        if isinstance(value, str):
            value = value.strip()
            if self.path and not value:
                raise self._error(value, "the path is empty. Name one, or leave the flag out")
            if (
                not self.path
                and self.name != "label"
                and re.match(r"(uniform|loguniform|choice)\(", value)
            ):
                raise self._error(value, "only `jaxrl-e2e search` and `evolve` take a range")
            unset = ("none",) if self.kind == tuple[str, ...] else ("", "none")
            if self.optional and value.lower() in unset and self.kind is not str:
                value = None
        if value is None:
            if not self.optional:
                raise self._error(value, "it needs a value")
            return None
        if self.kind is float:
            return self._floats(value)
        if self.kind is int:
            return self._count(value)
        if self.kind is bool:
            return self._bool(value)
        if self.kind is dict:
            parsed = self._object(value)
            redaction.redact(parsed)  # So that its secrets are hidden wherever they appear.
            return parsed
        if self.kind == tuple[int, ...]:
            return self._counts(value)
        if self.kind == tuple[float, ...]:
            return tuple(map(self._float, _items(value)))
        if self.kind == tuple[str, ...]:
            is_one_path = self.path and isinstance(value, str) and _exists(value)
            return tuple(map(self._text, [value] if is_one_path else _items(value)))
        is_name = self.choices and isinstance(value, str) and not usercode.is_users(value)
        return self._text(value) if self.kind is str or is_name else value

    def _error(self, value: object, why: str) -> UsageError:
        return UsageError(f"--{self.name}={value}: {why}.")

    def _text(self, value: object) -> str:
        if not isinstance(value, str | os.PathLike):
            raise self._error(value, "expected text")
        text = str(value)
        if self.path:
            locations.refuse_url(text, allows_bucket=self.name in _MAY_BE_IN_BUCKET)
        if self.choices and text not in self.choices:
            raise unknown(self.name, text, self.choices)
        return text

    def _bool(self, value: object) -> bool:
        word = str(value).lower()
        if word not in ("true", "false", "1", "0", "yes", "no"):
            raise self._error(value, f"write --{self.name} or --no{self.name}")
        return word in ("true", "1", "yes")

    def _object(self, value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if self.name == "env_params" and not isinstance(value, str):  # gymnax's own object.
            return value

        def refuse(word: str) -> None:
            raise ValueError(f"{word} is not finite")

        example = f"""write a JSON object, such as --{self.name}='{{"size": 8}}'"""
        try:
            parsed = json.loads(str(value), parse_constant=refuse)
        except (TypeError, ValueError) as error:
            raise self._error(value, f"{error}; {example}") from None
        if not isinstance(parsed, dict):
            raise self._error(value, example)
        return parsed

    def _counts(self, value: object) -> tuple[int, ...]:
        if isinstance(value, str) and re.search(r",0\d\d|(^|[,x])[1-3],\d{3}(?!\d)", value):
            raise self._error(
                value,
                "this could be a thousands separator. Write one number without it (1024), and "
                "several with x between them (2x256)",
            )
        return tuple(map(self._count, _items(value, "[,x]")))

    def _count(self, value: object) -> int:
        text = str(value).strip().lower()
        if "," in text or re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
            raise self._error(
                value,
                "expected one whole number, such as 500000, 500_000, 5e5 or 500k "
                "(only float flags take a list)",
            )
        scale = _SUFFIXES.get(text[-1:], 1)
        try:
            number = decimal.Decimal(text[:-1] if scale > 1 else text) * scale
        except decimal.DecimalException:
            number = decimal.Decimal("nan")
        if not number.is_finite() or number != number.to_integral_value() or abs(number) >= 2**63:
            raise self._error(value, "expected a whole number, such as 128, 5e5 or 500k")
        return int(self._within(int(number)))

    def _floats(self, value: object) -> schedules.Float | tuple[schedules.Float, ...]:
        if isinstance(value, str) and re.search(r"^[+-]?\d+,\d+([eE][+-]?\d+)?$|,0\d", value):
            raise self._error(
                value,
                "this could be a decimal comma. Write a number with a point (0.99), "
                "and a sweep with a point in each value (1.0,2.0)",
            )
        values = tuple(map(self._float_or_schedule, _items(value, r",(?![^(]*\))")))
        if not values or (len(values) > 1 and not self.sweepable):
            raise self._error(value, "expected one number")
        if len(set(values)) < len(values):
            raise self._error(value, "a value is listed twice; use --num_seeds for repeats")
        return values if len(values) > 1 else values[0]

    def _float_or_schedule(self, value: object) -> schedules.Float:
        if not schedules.is_schedule(value):
            if self.sweepable and (callable(value) or (isinstance(value, str) and "(" in value)):
                raise self._error(value, "the only schedule is linear(START,END), or rl.linear")
            return self._float(value)
        if not self.sweepable:
            raise self._error(value, "it is fixed when the program is compiled. Give one number")
        if len(ends := schedules.ends_of(value)) != 2:
            raise self._error(value, "write a schedule as 'linear(START,END)'")
        return schedules.Linear(*map(self._float, ends))

    def _float(self, value: object) -> float:
        try:
            number = float(typing.cast(float, value))
        except (TypeError, ValueError):
            raise self._error(value, "expected a number, such as 0.99 or 3e-4") from None
        if not math.isfinite(number) or abs(number) > _FLOAT32_MAX:
            raise self._error(value, "the value must be finite in float32")
        return self._within(number)

    def _within(self, number: float) -> float:
        if self.above is not None and number <= self.above:
            raise self._error(number, f"the value must be above {self.above}")
        if self.low is not None and number < self.low:
            raise self._error(number, f"the value must be at least {self.low}")
        if self.high is not None and number > self.high:
            raise self._error(number, f"the value must be at most {self.high}")
        return number


def _exists(source: str) -> bool:
    """Whether this names a file or a folder, perhaps followed by `@MEMBER`."""
    return os.path.exists(os.path.expanduser(re.sub(r"@\d+$", "", source)))


def _items(value: object, separator: str = ",") -> list[object]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(separator, value) if item.strip()]
    if isinstance(value, numbers.Number | os.PathLike) or getattr(value, "ndim", None) == 0:
        return [value]
    return list(value) if hasattr(value, "__iter__") else [value]


def _make_dataclass(cls: type) -> None:
    """A subclass that adds fields need not repeat the decorator."""
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def describe(cls: type) -> dict[str, Setting]:
    """The settings of a dataclass. A field that only changes a default keeps its parent's rules."""
    return _describe(cls)


@functools.cache
def _describe(cls: type) -> dict[str, Setting]:
    for parent in reversed(cls.__mro__):
        if dataclasses.is_dataclass(parent):
            _make_dataclass(parent)
    hints, settings = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        rules: Values = {}
        for parent in reversed(cls.__mro__):
            inherited = vars(parent).get("__dataclass_fields__", {}).get(field.name)
            rules = inherited.metadata.get("setting", rules) if inherited else rules
        kind = hints[field.name]
        union = typing.get_origin(kind) in (types.UnionType, typing.Union)
        options = typing.get_args(kind) if union else (kind,)
        kinds = [option for option in options if option is not type(None)]
        kind = kinds[0] if len(kinds) == 1 else Any
        kind = dict if typing.get_origin(kind) is dict else kind
        optional = len(kinds) < len(options) or kind is Any
        settings[field.name] = Setting(field.name, kind, optional, field.default, **rules)
    return settings


def read_all(cls: type, values: Mapping[str, object]) -> Values:
    """Those of `values` that are settings of `cls`, checked."""
    settings = describe(cls)
    return {name: settings[name].read(value) for name, value in values.items() if name in settings}


def make(cls: type[_Owner], values: Mapping[str, object]) -> _Owner:
    """An instance from those of `values` that are its settings, checked."""
    return cls(**read_all(cls, values))


def select(cls: type[_Owner], values: Values) -> _Owner:
    """An instance from those of some checked values that are its settings."""
    return cls(**{name: value for name, value in values.items() if name in describe(cls)})


def swept(value: schedules.Float | tuple[schedules.Float, ...]) -> tuple[schedules.Float, ...]:
    """The values of a float setting: one, or those of its sweep."""
    return value if isinstance(value, tuple) else (value,)


def values_of(instance: object) -> Values:
    return {name: getattr(instance, name) for name in describe(type(instance))}


def to_json(value: object) -> Any:
    """A value as strict JSON holds it: null if it is not finite, and an object by its name."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): to_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, os.PathLike | schedules.Linear):
        return str(value)
    return value if isinstance(value, str | int | None) else usercode.name_of(value)


def text_of(value: object) -> str:
    """A JSON value as a flag takes it."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)


def fits_json(value: object) -> bool:
    """Whether `to_json` keeps all of a value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return all(isinstance(key, str) and fits_json(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(fits_json, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return is_finite or isinstance(value, str | int | os.PathLike | schedules.Linear | None)
