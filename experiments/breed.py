"""One generation on a server: check and rank exported .npz files, and write the next jobs.

  jaxrl-e2e breed uploads/*.npz --out=next --population=8 --learning_rate='loguniform(1e-5,1e-2)'
  jaxrl-e2e train --flagfile=next/0.flags --run_dir=runs/job

A bad file is refused by name, and the rest go on. The jobs get the flags that most files have, and
any flags of `train` that you give. An agent's float may be a range, as in `evolve`. Write each flag
as --name=value.
"""

from jaxrl_e2e.core import ranges, settings
from jaxrl_e2e.experiments import command
from jaxrl_e2e.training.population.breed import Breeding, breed

FLAGS = settings.describe(Breeding)


def main(arguments: list[str]) -> int:
    texts, rest = ranges.split(arguments)
    request, flags = command.parse_training(rest, Breeding)
    names = [word for word in request.arguments if not word.startswith("-")]
    request = request._replace(arguments=[x for x in request.arguments if x.startswith("-")])
    breed(names, settings.make(Breeding, flags), request, texts)
    return command.FINISHED


def run() -> None:
    command.launch(main, lambda _: command.help_text(__doc__, list(FLAGS.values())))


if __name__ == "__main__":
    run()
