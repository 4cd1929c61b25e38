"""What `--preset=auto` knows of a run. The env's name is no part of it."""

from typing import Literal, NamedTuple

from jaxrl_e2e.core import sets, spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.networks import images, torsos

Kind = Literal["vector", "planes", "grid", "pixels"]
SHAPE_FLAGS = {"num_envs", "rollout_length", "batch_size", "num_minibatches", "minibatch_size"}
_MANY_CONTROLS = 3


class Task(NamedTuple):
    """An env's outline, and the user's wishes.

    Attributes:
        sees: "vector" if the observation has no image; "planes" for small images of only 0 and 1;
            "grid" for other small images; "pixels" for large ones.
        inputs: The numbers in an observation, with those of one item for each set.
        controls: The real numbers in an action.
        time_limit: The env's, if it states one.
        is_hosted: Whether the env steps on the host, where a step costs far more.
        given: The user's flags, some of which change what suits the others.
        has_choices: Whether an action is multi-discrete.
    """

    sees: Kind
    inputs: int
    controls: int
    time_limit: int | None
    is_hosted: bool
    given: Values
    has_choices: bool = False

    @classmethod
    def of(cls, env: ProgramEnv, given: Values) -> "Task":
        actions = env.action_space
        box = actions.box if isinstance(actions, spaces.Composite) else actions
        return cls(
            sees=_kind_of(env.observation_space),
            inputs=sum(sets.one_item(part).size for part in spaces.leaves(env.observation_space)),
            controls=box.size if isinstance(box, spaces.Box) else 0,
            time_limit=env.time_limit,
            is_hosted=env.is_hosted,
            given=given,
            has_choices=isinstance(actions, spaces.Discrete) and bool(actions.shape),
        )

    @property
    def is_large(self) -> bool:
        return self.controls >= _MANY_CONTROLS

    @property
    def starts_trained(self) -> bool:
        return bool(self.given.get("init_from")) or self.is_pretrained

    @property
    def is_pretrained(self) -> bool:
        return bool(self.given.get("demonstrations")) and self.given.get("pretrain_steps") != 0

    @property
    def is_offline(self) -> bool:
        return self.given.get("total_steps") == 0

    def length(self, usual: int) -> int:
        """The env steps that the user allows for learning, or else the usual number."""
        return self.given.get("schedule_steps") or self.given.get("total_steps") or usual


def _kind_of(space: spaces.Space) -> Kind:
    pictures = [part for part in spaces.leaves(space) if images.is_image(part)]
    if not pictures:
        return "vector"
    if torsos.fitting_network(space) == "nature":
        return "pixels"
    return "planes" if all(isinstance(x, spaces.Box) and x.is_boolean for x in pictures) else "grid"
