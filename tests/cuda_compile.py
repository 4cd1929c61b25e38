"""Builds with the real CUDA compiler, for cards that are not here. Run it with `make cuda`."""

import re

import jax
import pytest
from support import arguments, config_of, probe

from jaxrl_e2e.backend import targets, xla_options
from jaxrl_e2e.experiments import train
from jaxrl_e2e.training import build

# The most launches in an update. They move a little with the version of JAX.
BUDGETS = {
    "playground": (
        dict(env="playground/CartpoleBalance", preset="ppo_playground_accelerator", target="h100"),
        10_000,
    ),
    "cartpole": (dict(env="CartPole-v1", preset="ppo_classic", target="h100"), 1200),
    "breakout": (
        dict(env="Breakout-MinAtar", preset="ppo_minatar", num_seeds=256, target="h100"),
        3700,
    ),
    "8 cards": (
        dict(env="CartPole-v1", preset="ppo_accelerator", mesh="1x8", target="h100:8"),
        1700,
    ),
    "sac": (dict(env="Pendulum-v1", preset="sac_continuous", target="a100"), 2400),
    "pqn": (dict(env=probe("Maze"), preset="pqn_classic", memory="gru", target="h100"), 46_000),
    "atari": (dict(preset="sebulba", network="nature", target="a100:4"), 9100),
    "dqn": (dict(env="CartPole-v1", preset="dqn_classic", target="h100"), 560),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_init_training_and_evaluation_compile_within_their_launches(name, capsys):
    flags, budget = BUDGETS[name]
    assert train.main([*arguments(flags), "--dry_run"]) == 0
    output = capsys.readouterr().out

    def figure(words):
        return float(
            re.search(rf"([\d,.]+) {words}", output.partition("Launches")[2])[1].replace(",", "")
        )

    with capsys.disabled():
        print(f"\n{name}\n{output[output.index('Memory') :]}")
    assert 100 < figure("per update") <= budget
    assert figure("for init") < 1000
    assert min(map(figure, ["per env step", "per gradient step", "per step of evaluation"])) > 3
    assert (figure("per update, at branches") > 0) == (name == "pqn")


@pytest.mark.parametrize("flags", [{}, dict(n_step=1, num_seeds=2, mesh="1x2", target="h100:2")])
def test_an_update_makes_no_copy_of_the_replay(flags):
    flags = dict(env="CartPole-v1", preset="dqn_classic", replay_size="4M", target="h100") | flags
    program = build.program(config_of(flags | dict(dry_run=True)), targets.devices(flags["target"]))
    memory = program.trace_chunk().lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * memory.argument_size_in_bytes


@pytest.mark.parametrize("name", [None, *xla_options.CANDIDATES["gpu"]])
def test_each_candidate_compiles_and_those_for_graphs_take_the_loop_from_the_host(name, tmp_path):
    def loop(x):
        return jax.lax.scan(lambda x, _: (jax.numpy.tanh(x @ x.T) @ x @ x @ x, None), x, length=4)[
            0
        ]

    device = jax.sharding.SingleDeviceSharding(targets.devices("h100")[0])
    lowered = jax.jit(loop).lower(jax.ShapeDtypeStruct((64, 64), "float32", sharding=device))
    lowered.compile(xla_options.CANDIDATES["gpu"].get(name, {}) | {"xla_dump_to": str(tmp_path)})
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    is_driven_by_host = re.search(r"^\d+: kWhile", thunks.read_text(), re.MULTILINE) is not None
    assert is_driven_by_host == ("graph" not in str(name))
