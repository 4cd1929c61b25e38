"""The errors that users see, and helpers that write their messages."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from types import ModuleType

from jaxrl_e2e.system import redaction

# What other libraries call our settings.
_SYNONYMS = {
    "learning_rate": "lr step_size actor_lr policy_lr",
    "critic_learning_rate": "critic_lr q_lr",
    "lr_schedule": "anneal_lr",
    "gamma": "discount discount_factor discounting",
    "gae_lambda": "lam lambda lambda_",
    "entropy_coef": "ent_coef entropy_cost",
    "value_coef": "vf_coef vf_loss_coeff",
    "value_clip": "clip_vloss clip_range_vf vf_clip_param",
    "target_kl": "desired_kl kl_target",
    "target_period": "target_update_interval target_network_frequency",
    "action_repeat": "frame_skip frameskip",
    "clip_epsilon": "clip clip_coef clip_eps clip_param clip_range",
    "total_steps": "steps timesteps total_timesteps num_timesteps",
    "rollout_length": "n_steps num_steps unroll_length horizon",
    "num_epochs": "epochs n_epochs update_epochs num_sgd_iter",
    "num_envs": "n_envs",
    "hidden_sizes": "net_arch fcnet_hiddens layers",
    "replay_size": "buffer_size",
    "warmup_steps": "learning_starts",
    "run_dir": "logdir log_dir output_dir save_dir workdir",
    "env": "env_id env_name",
    "agent": "algo algorithm",
}


class _Redacted(Exception):
    def __init__(self, *args: object):
        super().__init__(*(redaction.redact(x) if isinstance(x, str) else x for x in args))


class UsageError(_Redacted, ValueError):
    """Bad input. The message names the cause and the fix; a command exits with status 2."""


class RunError(_Redacted, RuntimeError):
    """A run has failed, as when its env crashes. A command exits with status 1."""


class Stopped(RunError):
    """A request to stop has interrupted an env. The argument is its reason, such as `SIGTERM`."""

    def __str__(self) -> str:
        return f"Stopped by {self.args[0]} while waiting for the env."


def refuse_unknown(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise the error of `unknown` for the first of these names that is not known."""
    if unknown_names := [name for name in names if name not in known]:
        raise unknown(kind, unknown_names[0], known)


def unknown(kind: str, name: str, known: Iterable[str], prefix: str = "") -> UsageError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    names = {candidate.lower(): candidate for candidate in known}
    near = [other for other in names if name and other.startswith(name.lower())][:3]
    near += difflib.get_close_matches(name.lower(), names)
    near = [other for other in names if name.lower() in _SYNONYMS.get(other, "").split()] or near
    if near:
        hint = "Did you mean " + " or ".join(prefix + names[n] for n in dict.fromkeys(near)) + "?"
    elif not names:
        hint = "There are none to choose from."
    else:
        choices = [prefix + other for other in names.values()]
        hint = "Choose from " + ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else ".")
    return UsageError(f"Unknown {kind} '{prefix}{name}'. {hint}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs {module} ({error}). {install_hint(extra)}") from error


def install_hint(extra: str) -> str:
    return f"Install it with: pip install 'jaxrl-e2e[{extra}]' (in a clone: '.[{extra}]')."
