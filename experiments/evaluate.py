"""Play whole episodes with a run's policies, on seeds that training never used.

  jaxrl-e2e evaluate --run_dir=runs/earlier --episodes=100 --greedy
  jaxrl-e2e evaluate --run_dir=runs/earlier --env_kwargs='{"gravity": 12}' --out=heavy.json
  jaxrl-e2e evaluate --run_dir=runs/earlier --episodes=1 --video=play.gif
  jaxrl-e2e evaluate --run_dir=runs/game --against=runs/other@3

The run may still be training.
"""

import dataclasses

from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.evaluation.evaluate import TRAINING_FLAGS, Evaluation, evaluate
from jaxrl_e2e.experiments import command

_HELP = {
    "run_dir": "The run.",
    "env": "Play another env with the same spaces. Default: the run's.",
    "env_kwargs": "Changes to the env's arguments, as a JSON object.",
    "env_params": "Changes to an on-device env's parameters, as a JSON object.",
    "team": "The team whose returns are shown first. Default: the run's.",
    "seed": "Another seed gives other episodes.",
}
FLAGS = {
    name: dataclasses.replace(flag, group="Evaluation", help=_HELP[name]) if name in _HELP else flag
    for name in (*_HELP, *TRAINING_FLAGS)
    for flag in [settings.describe(Options)[name]]
} | settings.describe(Evaluation)


def main(arguments: list[str]) -> int:
    given = command.parse(arguments, FLAGS)
    evaluate(settings.make(Options, given), settings.make(Evaluation, given))
    return command.FINISHED


def run() -> None:
    command.launch(main, lambda _: command.help_text(__doc__, list(FLAGS.values())))


if __name__ == "__main__":
    run()
