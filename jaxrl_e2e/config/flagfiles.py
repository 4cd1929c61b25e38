"""Command lines and flagfiles, read by absl into text by setting name."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from absl import flags

from jaxrl_e2e.core.settings import Setting, text_of
from jaxrl_e2e.system.errors import UsageError

BESIDE = "{flagfile}.npz"  # As --init_from: the file of that ending beside the flagfile.
_STRING = r'"(?:\\.|[^"\\])*+"'  # As in JSON. A # inside one starts no comment.
_LINE_END = r"(?:\s+#.*|\s+\\)?"  # A comment, or the backslash of a command pasted from a shell.
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_PLAIN = str.maketrans(
    {"\u00a0": " ", "\u200b": "", "\ufeff": "", "\u2212": "-"} | dict.fromkeys("“”", '"')
)


def expand(arguments: Sequence[str], within: tuple[Path, ...] = ()) -> list[str]:
    """The arguments with each `--flagfile` replaced by its contents."""
    expanded, rest = [], iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        path = Path(value if equals else next(rest, "")).expanduser()
        if within and not path.exists():
            path = within[-1].parent / path
        if path.resolve() in within:
            raise UsageError(f"The flagfile {path} includes itself.")
        lines = [_with_weights_beside(path, line) for line in read(path)]
        expanded += expand(lines, (*within, path.resolve()))
    return expanded


def _with_weights_beside(flagfile: Path, argument: str) -> str:
    """A job from `breed` is a flagfile and an .npz, which are moved together."""
    name, _, value = argument.partition("=")
    beside = flagfile.with_suffix(".npz")
    return f"{name}={beside}" if (name, value) == ("--init_from", BESIDE) else argument


def read(path: Path) -> list[str]:
    """One flag per line, as any editor saves it. absl's own reader trips on a BOM or a space."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"The flagfile {path} cannot be read: {error.strerror}.") from error
    text = raw.decode(json.detect_encoding(raw), errors="replace")  # A comment may hold anything.
    arguments = []
    for number, line in enumerate(text.translate(_PLAIN).replace("\x1a", "").splitlines(), 1):
        line = line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        match = re.fullmatch(r"(--?\w+)(?:\s*=(.*)|(\s.*))?", line)
        value, is_quoted = _value_in(match[2] or match[3] or "") if match else ("", False)
        if _UNDECODED in (value if match else line):
            raise UsageError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.")
        if not match or (not is_quoted and re.search(r"(^|\s)--\w+", re.sub(_STRING, "", value))):
            raise UsageError(f"{path}, line {number}: expected one --flag=value, not {line!r:.80}.")
        has_value = match[2] is not None or value or is_quoted
        arguments.append(f"{match[1]}={value}" if has_value else match[1])
    return arguments


def _value_in(text: str) -> tuple[str, bool]:
    """The value in the rest of a flag's line, and whether it stood in quotes."""
    if quoted := re.fullmatch(rf"""\s*(['"])(.*?)\1{_LINE_END}""", text):
        return quoted[2].replace('\\"', '"') if quoted[1] == '"' else quoted[2], True
    plain = re.fullmatch(rf"((?>{_STRING}|.)*?){_LINE_END}", text)
    return plain[1].strip() if plain else text, False


def lines_of(values: Mapping[str, object]) -> list[str]:
    """The lines of a flagfile that gives these values."""

    def written(text: str) -> str:
        forms = [f"'{text}'", '"{}"'.format(text.replace('"', '\\"'))]
        forms = forms if " " in text else [text, *forms]
        return next((form for form in forms if _value_in(form)[0] == text), text)

    return [f"--{name}={written(text_of(value))}" for name, value in values.items()]


def parse(
    arguments: Sequence[str], settings: Mapping[str, Setting]
) -> tuple[dict[str, str], list[str]]:
    """The values given for these settings, and the arguments that are left."""
    for flag, following in itertools.pairwise(arguments):
        setting = settings.get(flag.lstrip("-")) if flag.startswith("-") else None
        if setting and setting.kind is not bool and re.match(r"--|-[A-Za-z]\w*(=|$)", following):
            raise UsageError(
                f"{flag} needs a value, but {following} follows it. Write {flag}=VALUE."
            )
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    for name, setting in settings.items():
        define = flags.DEFINE_boolean if setting.kind is bool else flags.DEFINE_string
        define(name, None, setting.help or name, flag_values=values)
    try:
        rest = values(["", *arguments], known_only=True)[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).removeprefix('flag ')}.") from error
    return {name: str(values[name].value) for name in settings if values[name].present}, rest


def refuse_leftovers(arguments: Sequence[str], unknown_flag: Callable[[str], UsageError]) -> None:
    """Raise for the first of the arguments that no setting took, if there is one."""
    if arguments and arguments[0].startswith("-"):
        raise unknown_flag(name_of(arguments[0]))
    if arguments:
        raise UsageError(
            f"Unexpected argument '{arguments[0]}'. Write flags as --name=value, with no spaces."
        )


def name_of(argument: str) -> str:
    return argument.lstrip("-").partition("=")[0]
