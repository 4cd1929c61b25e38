"""Write flags.md from the declared settings. A test checks that it is current."""

from pathlib import Path

from jaxrl_e2e.agents.registry import AGENTS
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core.settings import describe
from jaxrl_e2e.experiments import benchmark, breed, check_env, command, evaluate, export, report
from jaxrl_e2e.searching.space import Search
from jaxrl_e2e.training.population.evolve import Evolution

INTRO = """# Flags

`python docs/write_flags.py` writes this page; `jaxrl-e2e COMMAND --help` prints the same. A
[preset](agents.md#presets) overrides these defaults. A flag marked * takes a comma list as a sweep.
`search`, `evolve`, `breed` and `benchmark` also take the flags of `train`.
"""


def section(title, settings):
    lines = [f"\n## {title}\n", "| Flag | Meaning |", "|---|---|"]
    for setting in settings:
        flag, text = command.usage_of(setting)
        lines.append(f"| `{flag}`{' *' * setting.sweepable} | {text} |")
    return "\n".join(lines) + "\n"


def page():
    agents = {name: describe(cls) for name, cls in AGENTS.items()}
    shared = [
        s for s in agents["ppo"].values() if all(s in fields.values() for fields in agents.values())
    ]
    parts = {"train": describe(Options).values(), "Every agent": shared}
    for name, fields in agents.items():
        parts[f"--agent={name}"] = [s for s in fields.values() if s not in shared]
    parts |= {"search": describe(Search).values(), "evolve": describe(Evolution).values()}
    for module in (breed, evaluate, report, export, check_env):
        parts[module.__name__.rpartition(".")[2]] = module.FLAGS.values()
    parts["benchmark"] = describe(benchmark.Benchmark).values()
    return INTRO + "".join(section(*part) for part in parts.items())


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8")
