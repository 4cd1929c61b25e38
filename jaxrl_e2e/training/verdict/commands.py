"""The commands that a verdict suggests, ready to be pasted."""

import dataclasses
import shlex
from collections.abc import Collection
from pathlib import Path

from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import OPERATIONAL, Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.storage import directory
from jaxrl_e2e.system.usercode import IN_MEMORY

_OPENS_ENV = ["env", "env_kwargs", "env_params", "env_python"]
_OPENS_ENV += ["drop_obs", "max_items", "mask_actions", "teams"]


@dataclasses.dataclass(frozen=True)
class Commands:
    """Shell commands, or calls in Python if the run was given objects that no name reaches.

    Attributes:
        flags: Those that make the run again in a new folder, with any secrets hidden.
        folder: The run's.
        command: `train` or `evolve`.
    """

    flags: Json
    folder: Path
    command: str = "train"

    @classmethod
    def of(cls, config: Config, folder: Path) -> "Commands":
        described = settings.describe(Options) | settings.describe(type(config.agent))
        left_out = {*config.from_preset, *OPERATIONAL} - {"env_python"}
        flags = {
            name: x
            for name, x in config.flags.items()
            if name not in left_out and x not in (None, {})
            if x != settings.to_json(described[name].default) or name in config.agent.given
        }
        if config.stored:  # It no longer says which of its values came from a preset.
            flags["preset"] = "none"
        flags = {"env": None} | flags | {"total_steps": config.options.total_steps}
        return cls(directory.without_secrets(flags), folder, config.command)

    def for_setting(self, swept: Json) -> "Commands":
        """With one value for each of the hyperparameters and env parameters that differ."""
        flags = self.flags | {n: x for n, x in swept.items() if not n.startswith(ENV_PREFIX)}
        if params := {n.removeprefix(ENV_PREFIX): x for n, x in swept.items() if n not in flags}:
            flags["env_params"] = flags["env_params"] | params
        return dataclasses.replace(self, flags=flags)

    def train(self, **changes: object) -> str:
        return _text("train", self.flags | changes)

    def train_longer(self) -> str:
        flags = {"run_dir": str(self.folder), "total_steps": 2 * self.flags["total_steps"]}
        return _text(self.command, self._only(_objects(self.flags)) | flags)

    def search(self) -> str:
        return _text("search", self._only(settings.describe(Options).keys() - {"num_seeds"}))

    def check_env(self) -> str:
        if "env" in _objects(self.flags):
            return f"rl.rollout(rl.load_policy({str(self.folder)!r}), env, greedy=False)"
        return _text("check_env", self._only(_OPENS_ENV))

    def evaluate_greedily(self) -> str:
        if "env" in _objects(self.flags):
            return f"rl.evaluate({str(self.folder)!r}, env, greedy=True)"
        return f"{directory.command_line('evaluate', 'run_dir', self.folder)} --greedy"

    def _only(self, names: Collection[str]) -> Json:
        return {name: x for name, x in self.flags.items() if name in names}


def _objects(flags: Json) -> list[str]:
    return [name for name, x in flags.items() if isinstance(x, str) and x.startswith(IN_MEMORY)]


def _text(command: str, flags: Json) -> str:
    if objects := _objects(flags):
        keywords = (f"{n}={n if n in objects else repr(x)}" for n, x in flags.items())
        return f"rl.{command}({', '.join(keywords)})"
    arguments = (f"--{name}={shlex.quote(settings.text_of(x))}" for name, x in flags.items())
    return " ".join(["jaxrl-e2e", command, *arguments])
