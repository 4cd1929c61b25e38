"""Measure how fast a configuration trains on this hardware, and where the time goes.

  jaxrl-e2e benchmark --env=Breakout-MinAtar
  jaxrl-e2e benchmark --env=CartPole-v1 --sweep=num_seeds

It takes the flags of `train`, and writes no run directory.
"""

import contextlib
import dataclasses

import jax

from jaxrl_e2e.backend import cluster, devices, mesh, resources, xla_options
from jaxrl_e2e.backend.tuning import CompilerOptions
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json, setting
from jaxrl_e2e.experiments import command
from jaxrl_e2e.storage import directory, files
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.formatting import count, table
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import build, local_processes, profile
from jaxrl_e2e.training.output import announce
from jaxrl_e2e.training.output.console import Console

CLEAR_GAIN = 1.05  # A smaller one may be noise.
KNEE = 0.9  # The knee is the smallest size with this share of the best speed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    seconds: float = setting(
        5.0, "How long to time each size.", above=0, static=True, group="Benchmark"
    )
    sweep: str | None = setting(
        None,
        "Double this until the speed stops rising.",
        choices=("num_envs", "num_seeds"),
        group="Benchmark",
    )
    doublings: int = setting(10, "The most doublings of a sweep.", low=1, group="Benchmark")
    candidates: bool | None = setting(
        None,
        "Also time some XLA options, and suggest the best. Default: on a GPU.",
        group="Benchmark",
    )
    trace: str | None = setting(
        None, "A folder for a profiler trace of one update.", group="Benchmark", path=True
    )
    out: str | None = setting(None, "A JSON file for the results.", group="Benchmark", path=True)


def main(arguments: list[str]) -> int:
    request, values = command.parse_training(arguments, Benchmark)
    flags = settings.make(Benchmark, values)
    if refused := sorted(request.values.keys() & {"run_dir", "dry_run", "target", "init_from"}):
        raise UsageError(f"--{refused[0]} belongs to `jaxrl-e2e train`. Leave it out.")
    out = flags.out and directory.check_output("out", flags.out, (".json",))
    results = local_processes.run(lambda of_process, _: _benchmark(of_process, flags), request)
    if out and results:
        files.write_json(out, results)
    return command.FINISHED


def _benchmark(request: resolve.Request, flags: Benchmark) -> list[Json]:
    """Only process 0 returns the results."""
    with devices.use(settings.make(Options, request.values)) as chosen:
        console = Console(silent=not cluster.is_leader())
        results = _sweep(resolve.read(request), chosen, flags, console)
        return results if cluster.is_leader() else []


def _sweep(
    given: resolve.Given, chosen: list[jax.Device], flags: Benchmark, console: Console
) -> list[Json]:
    """One result for each size. Without `--sweep` there is one size."""
    results: list[Json] = []
    for _ in range(1 + flags.doublings):
        try:
            results.append(_measure(given, chosen, flags, console, is_first=not results))
        except UsageError as error:
            if not results:
                raise
            warn(f"The sweep ends here. {error}")
            break
        speeds = [result["steps_per_second"] for result in results]
        if not flags.sweep or (len(speeds) > 2 and max(speeds[-2:]) * KNEE < max(speeds[:-2])):
            break
        given.values["num_envs"] = results[-1]["num_envs"]  # So that only one size changes.
        given.values[flags.sweep] = 2 * results[-1][flags.sweep]
    if flags.sweep:
        knee = next(r for r in results if r["steps_per_second"] >= KNEE * max(speeds))
        console.say(
            f"\nThe knee is at --{flags.sweep}={knee[flags.sweep]}: the least with {KNEE:.0%} of "
            "the best speed seen."
        )
    if flags.trace:
        console.say(f"The trace is in {flags.trace}. Open it with XProf or Perfetto.")
    return results


def _measure(
    given: resolve.Given,
    chosen: list[jax.Device],
    flags: Benchmark,
    console: Console,
    is_first: bool,
) -> Json:
    config, platform = resolve.resolve(given, fills_accelerator=True), chosen[0].platform
    is_asked = platform == "gpu" if flags.candidates is None else flags.candidates
    candidates = xla_options.CANDIDATES.get(platform, {}) if is_asked and is_first else {}
    with contextlib.closing(config.env), resources.explaining_exhaustion():
        program = build.program(config, chosen)
        timing = profile.measure(
            config, program, flags.seconds, is_first, flags.trace if is_first else None, candidates
        )
    if is_first:
        console.say(table(announce.overview(config, program, chosen)) + "\n")
        console.say(
            "Time: " + ", ".join(f"{part} {share:.0%}" for part, share in timing.shares.items())
        )
    envs, seeds, name = config.agent.num_envs, config.options.num_seeds, mesh.name_of(program.mesh)
    speed = f"{timing.steps_per_second:,.0f} steps/s"
    if (frames := config.env.frames_per_step) > 1:
        speed += f", {timing.steps_per_second * frames:,.0f} frames/s"
    console.say(
        f"{seeds} seeds x {envs} envs on mesh {name}: {speed}, {count(timing.flops_per_second)} "
        f"FLOP/s; compiled in {timing.compile_seconds:.1f} s"
    )
    if candidates:
        console.say(_compare(timing, candidates))
    shape = {"num_envs": envs, "num_seeds": seeds, "mesh": name, "preset": config.flags["preset"]}
    return shape | {"device_kind": chosen[0].device_kind} | timing._asdict()


def _compare(timing: profile.Timing, candidates: dict[str, CompilerOptions]) -> str:
    ratios = {name: x / timing.steps_per_second for name, x in timing.candidates.items() if x}
    rows = [["XLA options", "steps/s", "against the default"]] + [
        [name, f"{x:,.0f}", f"{ratios[name]:.2f}x"] if x else [name, "failed", ""]
        for name, x in timing.candidates.items()
    ]
    best = max(ratios, key=ratios.__getitem__, default=None)
    advice = "None is clearly faster than the default."
    if best and ratios[best] >= CLEAR_GAIN:
        advice = f"For the best, add: {xla_options.as_flag(candidates[best])}"
    return f"\n{table(rows)}\n{advice}"


def run() -> None:
    command.launch(main, lambda args: command.training_help(__doc__, args, Benchmark))


if __name__ == "__main__":
    run()
