"""Write one member's policy for use without this package, or its weights for another run.

  jaxrl-e2e export --run_dir=runs/earlier --member=0 --format=onnx --out=policy.onnx
  jaxrl-e2e export --run_dir=runs/earlier --format=npz --out=weights.npz

The ONNX file takes raw observations in a batch of any size, and first gives the greedy action.
`train --init_from` takes the .npz.
"""

from jaxrl_e2e.backend import devices
from jaxrl_e2e.core import settings
from jaxrl_e2e.evaluation.export import Export, export
from jaxrl_e2e.experiments import command

FLAGS = settings.describe(Export)


def main(arguments: list[str]) -> int:
    devices.keep_to_cpu()
    export(settings.make(Export, command.parse(arguments, FLAGS)))
    return command.FINISHED


def run() -> None:
    command.launch(main, lambda _: command.help_text(__doc__, list(FLAGS.values())))


if __name__ == "__main__":
    run()
