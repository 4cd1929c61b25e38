"""The median member of an evolved population, against the same population left alone."""

import statistics
import sys
import tempfile

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import evolve

FLAGS = ["--env=Acrobot-v1", "--total_steps=100k", "--population=8", "--quiet"]
FLAGS += ["--preset=ppo_classic", "--learning_rate=loguniform(1e-7,1e-1)"]
WAYS = {"left alone": "--generations=1", "select": "--merge=select", "average": "--merge=average"}


def main():
    for name, flag in WAYS.items():
        medians = []
        for repeat in range(5):
            with tempfile.TemporaryDirectory() as folder:
                if status := evolve.main(
                    [*FLAGS, flag, f"--seed={8 * repeat}", f"--run_dir={folder}"]
                ):
                    sys.exit(status)
                members = rl.load_run(folder).summary["members"]
            medians.append(statistics.median(member["episode_return"] for member in members))
        print(f"{name}: {', '.join(f'{median:.0f}' for median in medians)}", flush=True)


if __name__ == "__main__":
    main()
