"""Search hyperparameters, with one trial at a time on each core or accelerator.

  jaxrl-e2e search --env=Pendulum-v1
  jaxrl-e2e search --env=CartPole-v1 --total_steps=50k --trials=20 \\
      --learning_rate='loguniform(1e-5,1e-2)' --hidden_sizes='choice(64x64,128x128)'
  jaxrl-e2e search --grid --env='choice(CartPole-v1,Acrobot-v1)' --agent='choice(ppo,pqn)'

It takes the flags of `train`. Any that shapes learning may be a range: 'uniform(LOW,HIGH)',
'loguniform(LOW,HIGH)' or 'choice(A,B,...)'. With no range, it varies the learning rate, the
discount, lambda and exploration around their defaults, for the steps of about five runs.
Here --devices counts the devices of one worker.
The same command resumes a search, or joins it from another machine.
"""

from jaxrl_e2e.backend import devices
from jaxrl_e2e.core import ranges
from jaxrl_e2e.experiments import command
from jaxrl_e2e.searching.search import search
from jaxrl_e2e.searching.space import Search


def main(arguments: list[str]) -> int:
    texts, rest = ranges.split(arguments)
    devices.keep_to_cpu()
    return command.status_of(search(*command.parse_training(rest, Search), texts).summary["status"])


def run() -> None:
    command.launch(main, lambda args: command.training_help(__doc__, ranges.split(args)[1], Search))


if __name__ == "__main__":
    run()
