"""Write api.md from the docstrings. A test checks that it is current."""

import inspect
import re
from pathlib import Path

import jaxrl_e2e as rl

INTRO = """# API reference

These are the public names, after `import jaxrl_e2e as rl`. `python docs/write_api.py` writes this
page from their docstrings. [Python](python.md) shows how to use them, and [Flags](flags.md) lists
the settings of runs and agents. In shapes, T is the steps of a rollout and N its slots: one for
each agent in each env. In a loss, L is the length of a sequence and B the size of the batch.
"""
# Each name, and the methods that are public.
SECTIONS = {
    "Training": {"train": "", "search": "", "evolve": "", "linear": ""}
    | {"Program": "init update policy close"},
    "Runs and policies": {"load_run": "", "load_runs": "", "Run": "policy", "load_policy": ""}
    | {"Policy": "act step value params apply logits export", "evaluate": "", "rollout": ""},
    "Built-in agents": dict.fromkeys(["PPO", "IMPALA", "SAC", "PQN", "DQN", "AlphaZero"], ""),
    "Envs": {"DeviceEnv": "reset_one step_one render_one", "Env": "reset send recv close"}
    | dict.fromkeys(["TimeStep", "Box", "Discrete", "Set"], ""),
    "Writing an agent": {
        "Agent": "info_keys resolve build_network init_params init_state update_state noise act "
        "prepare make_minibatches loss learning_rates trainable constrain init_target "
        "adopt adapt update_target "
        "update_replay revise_replay pretraining_loss search_simulations prior_logits",
        "OnPolicyAgent": "discount",
        "OffPolicyAgent": "sample_transitions draw_ages reader read_transitions",
        "ReplayReader": "row is_step position steps_left inputs",
        "Shard": "mean split uniform",
        "Model": "__call__ policy_and_value apply random scale_reward",
        "Moments": "zeros update standardize",
    }
    | dict.fromkeys(["Torso", "Inputs", "Prediction", "Trajectory", "Plan"], "")
    | dict.fromkeys(["Transitions", "Origin", "setting", "gae", "check_agent"], ""),
    "Errors": {"UsageError": "", "RunError": ""},
}
LISTS = "Args", "Attributes", "Raises"


def signature(function):
    """Without annotations, which name private types."""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(shown))


def markdown(docstring):
    """Google's sections as lists."""

    def section(match):
        title, body = match[1], inspect.cleandoc("\n" + match[2])
        if title in LISTS:
            body = re.sub(r"(?m)^(\S.*?):", r"- `\1`:", re.sub(r"\n +", " ", body))
        return f"**{title}**\n\n{body}\n"

    text = inspect.cleandoc(docstring)
    return re.sub(r"(?m)^([A-Z]\w+):\n((?: {4}.*\n?)+)", section, text).strip()


def entry(level, name, thing):
    assert thing.__doc__, f"{name} has no docstring"
    call = f"`{name}{signature(thing)}`\n\n" if inspect.isroutine(thing) else ""
    return f"\n{'#' * level} {name}\n\n{call}{markdown(thing.__doc__)}\n"


def page():
    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(rl.__all__)
    parts = [INTRO, "\n| Section | Names |\n|---|---|\n"]
    for title, names in SECTIONS.items():
        links = ", ".join(f"[`{name}`](#rl{name.lower()})" for name in names)
        parts.append(f"| {title} | {links} |\n")
    for title, names in SECTIONS.items():
        parts.append(f"\n## {title}\n")
        for name, methods in names.items():
            thing = getattr(rl, name)
            parts.append(entry(3, f"rl.{name}", thing))
            parts += [entry(4, f"{name}.{x}", getattr(thing, x)) for x in methods.split()]
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
