"""`jaxrl-e2e COMMAND`."""

import gc
import importlib
import sys

import jaxrl_e2e
from jaxrl_e2e.system.errors import unknown
from jaxrl_e2e.system.subprocesses import GC_THRESHOLD

COMMANDS = {
    "train": "Train one or many members, or resume a run",
    "search": "Search hyperparameters",
    "evolve": "Train a population in generations",
    "breed": "Make a population's next jobs from the weights that machines send",
    "evaluate": "Play whole episodes with a trained policy; record a video",
    "report": "Draw curves and statistics of runs, as one HTML file",
    "export": "Write a policy as ONNX, or its weights as .npz",
    "check_env": "Test an env against the contract; show its spaces and speed",
    "benchmark": "Measure steps per second here, and where the time goes",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command in COMMANDS:
        del sys.argv[1]
        gc.set_threshold(GC_THRESHOLD)
        importlib.import_module(f"jaxrl_e2e.experiments.{command}").run()
    elif command == "--version":
        print(jaxrl_e2e.__version__)
    elif command in (None, "--help", "-h", "help"):
        print("Usage: jaxrl-e2e COMMAND --flag=value ...\n")
        print("\n".join(f"  {name:<11}{job}" for name, job in COMMANDS.items()))
        print("\nFor a command's flags: jaxrl-e2e COMMAND --help")
        sys.exit(2 if command is None else 0)
    else:
        print(f"Error: {unknown('command', str(command), COMMANDS)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
