"""What every command shares: reading flags, help, and exit statuses."""

import os
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence

import jax
from absl import app, flags, logging

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config import flagfiles, resolve
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.envs.suites import gymnax
from jaxrl_e2e.system import redaction, streams, usercode
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError, unknown

FINISHED, FAILED, BAD_INPUT, STOPPED = 0, 1, 2, 75
_HELP = {"--help", "-h", "-help", "--helpshort", "--helpfull"}


def launch(main: Callable[[list[str]], int], describe: Callable[[list[str]], str]) -> None:
    """Run `main` as an absl binary. Its flags depend on the agent, so it parses them itself."""

    def guarded(argv: list[str]) -> int:
        logging.set_verbosity(logging.WARNING)  # absl would print JAX's own notes.
        streams.make_safe()
        gymnax.defers_plotting_imports = True
        try:
            arguments = flagfiles.expand(argv[1:])
            if _HELP & set(arguments):
                print(describe([argument for argument in arguments if argument not in _HELP]))
                return FINISHED
            status = main(arguments)
        except Stopped as stop:
            print(stop, file=sys.stderr)
            status = STOPPED
        except SystemExit as error:  # Its status, perhaps 0, would say that the command had ended.
            print(
                f"Error: Your code ended the command: {usercode.summarize(error)}", file=sys.stderr
            )
            status = FAILED
        except (UsageError, RunError) as error:
            print(f"Error: {error}", file=sys.stderr)
            status = BAD_INPUT if isinstance(error, UsageError) else FAILED
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            status = STOPPED
        except Exception as error:
            if jax.distributed.is_initialized() and re.search(
                "(?i)gloo|nccl|heartbeat", str(error)
            ):
                print(f"Error: {cluster.LOST_PEER} ({str(error)[:200]})", file=sys.stderr)
            else:
                print(redaction.redact(traceback.format_exc()), end="", file=sys.stderr)
            status = FAILED
        if status == FAILED and jax.distributed.is_initialized():
            sys.stdout.flush()
            os._exit(status)  # JAX's shutdown would wait for processes that may be dead.
        return status

    def keep(argv: list[str]) -> list[str]:
        flags.FLAGS.mark_as_parsed()
        return argv

    app.run(guarded, flags_parser=keep)


def status_of(status: str | None) -> int:
    return STOPPED if status == "stopped" else FINISHED


def parse(arguments: Sequence[str], described: Mapping[str, Setting]) -> dict[str, str]:
    """The text given for these settings. There may be no other arguments."""
    values, rest = flagfiles.parse(arguments, described)
    flagfiles.refuse_leftovers(rest, lambda name: unknown("flag", name, described, "--"))
    return values


def parse_training(
    arguments: Sequence[str], extra: type | None = None
) -> tuple[resolve.Request, dict[str, str]]:
    """The flags of a run, and those of the dataclass `extra`, which a command adds to them."""
    described = settings.describe(extra) if extra else {}
    extra_values, rest = flagfiles.parse(arguments, described)
    values, rest = flagfiles.parse(rest, settings.describe(Options))
    return resolve.Request(values, rest, list(described)), extra_values


def training_settings(arguments: Sequence[str]) -> list[Setting]:
    """The flags of a run with the agent that these arguments name."""
    agent = resolve.read(parse_training(arguments)[0]._replace(arguments=())).agent_class
    options = list(settings.describe(Options).values())
    first = [setting for setting in options if setting.group == "What to train"]
    return [*first, *settings.describe(agent).values(), *(s for s in options if s not in first)]


def training_help(intro: str | None, arguments: Sequence[str], extra: type | None = None) -> str:
    described = settings.describe(extra) if extra else {}
    return help_text(intro, [*described.values(), *training_settings(arguments)], "Algorithm")


def grouped(described: Sequence[Setting], other: str) -> dict[str, list[Setting]]:
    groups: dict[str, list[Setting]] = {}
    for setting in described:
        groups.setdefault(setting.group or other, []).append(setting)
    return groups


def usage_of(setting: Setting) -> tuple[str, str]:
    """A flag with its default, and its help."""
    default = setting.default
    flag = f"--[no]{setting.name}" if setting.kind is bool else f"--{setting.name}"
    if setting.kind is not bool and default not in (None, ()):
        flag += f"={default}"
    text = setting.help + (f" One of {', '.join(setting.choices)}." if setting.choices else "")
    return flag, (text + (" Default: on." if default is True else "")).strip()


def help_text(intro: str | None, described: Sequence[Setting], other: str = "Flags") -> str:
    lines = [(intro or "").strip()]
    for group, members in grouped(described, other).items():
        lines += ["", f"{group}:"]
        for flag, text in map(usage_of, members):
            lead = f"  {flag} ".ljust(34)
            lines += textwrap.wrap(text, 100, initial_indent=lead, subsequent_indent=" " * 34) or [
                lead
            ]
    return "\n".join([*lines, "", "--flagfile=FILE reads flags from a file, one per line."])
