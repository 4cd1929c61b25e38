"""Train a population in generations, as the members of one program.

  jaxrl-e2e evolve --env=CartPole-v1 --population=8 --learning_rate='loguniform(1e-6,1e-1)'
  jaxrl-e2e evolve --env=Acrobot-v1 --merge=average

It takes the flags of `train`, and writes the same run directory, with lineage.jsonl. An agent's
float may be a range, within which it mutates: 'uniform(LOW,HIGH)', 'loguniform(LOW,HIGH)' or
'choice(A,B,...)'. With no range, the learning rate, the discount, lambda and exploration mutate
around their defaults. --total_steps counts one member's steps over all generations.
"""

from jaxrl_e2e.core import ranges
from jaxrl_e2e.experiments import command
from jaxrl_e2e.training import local_processes
from jaxrl_e2e.training.population.evolve import Evolution, evolve


def main(arguments: list[str]) -> int:
    texts, rest = ranges.split(arguments)
    request, flags = command.parse_training(rest, Evolution)
    outcome = local_processes.run(lambda of_process, _: evolve(of_process, flags, texts), request)
    return command.status_of(outcome.summary.get("status"))


def run() -> None:
    command.launch(
        main, lambda args: command.training_help(__doc__, ranges.split(args)[1], Evolution)
    )


if __name__ == "__main__":
    run()
