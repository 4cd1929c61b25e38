"""What randomised physics gains, and what a sweep of an env parameter costs.

python benchmarks/run.py env_params
"""

import tempfile

import numpy as np

import jaxrl_e2e as rl


def main():
    with tempfile.TemporaryDirectory() as folder:

        def train(name, **flags):
            flags |= dict(preset="ppo_continuous", run_dir=f"{folder}/{name}", quiet=True)
            return rl.train("Pendulum-v1", **flags)

        for name, mass in {"one mass": 1.0, "random masses": "uniform(0.6,1.6)"}.items():
            run = train(name, env_params={"m": mass}, num_seeds=4, total_steps="300k")
            scores = {
                m: rl.evaluate(run, env_params={"m": m}, greedy=True)["iqm"]
                for m in (0.4, 1.0, 2.0)
            }
            print(f"{name}: {', '.join(f'{x:.0f} at {m}' for m, x in scores.items())}")

        masses = np.linspace(0.6, 1.6, 8).tolist()
        for turn in range(3):
            for name, flags in {
                "8 seeds": dict(num_seeds=8),
                "8 masses": dict(env_params={"m": masses}),
            }.items():
                summary = train(f"{name} {turn}", total_steps="50k", **flags).summary
                print(f"{name}: {summary['steps_per_second']:,.0f} steps/s")


if __name__ == "__main__":
    main()
