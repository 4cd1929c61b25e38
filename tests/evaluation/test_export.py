import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest
from support import EXAMPLES, TINY, arguments, probe

import jaxrl_e2e as rl
from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.evaluation import onnx_graph
from jaxrl_e2e.experiments import export
from jaxrl_e2e.storage import weights

CASES = {
    "mlp": dict(env=probe("Drift"), activation="gelu"),
    "cnn, dict, masks, lstm": dict(
        env=probe("Kitchen"),
        env_kwargs={"several": True},
        memory="lstm",
        memory_size=4,
        agent_index=True,
    ),
    "pqn, gru": dict(env=probe("Uneven"), agent="pqn", memory="gru", memory_size=4, network="mlp"),
    "sac": dict(
        env=probe("Scenes"),
        env_kwargs={"continuous": True},
        agent="sac",
        warmup_steps=0,
        replay_size=64,
        minibatch_size=4,
    ),
}
WITHOUT_JAX = """
import json, sys
sys.modules["jax"] = None
import numpy, onnxruntime
given = onnxruntime.InferenceSession("p.onnx").run(None, dict(numpy.load("feed.npz")))
print(json.dumps([x.tolist() for x in given]))
"""


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_onnxruntime_alone_gives_the_policys_actions(case):
    run = rl.train(**CASES[case], total_steps=64, learning_rate=0.02, run_dir="r", **TINY)
    assert export.main(["--run_dir=r", "--out=p.onnx"]) == 0
    random, space = (
        np.random.default_rng(1),
        conversion.from_json(run.config["spaces"]["observation"]),
    )

    def draw(_, part):
        bounds = np.clip([part.low, part.high + (part.dtype.kind != "f")], -3, 255)
        return np.floor(random.uniform(*bounds, (9, *part.shape))).astype(part.stored_dtype)

    seen, extras = spaces.map_leaves(draw, space), {}
    arrays = jax.tree.leaves(seen)
    if run.config["spaces"]["masked"]:
        extras = dict(action_mask=(random.random((9, 5)) < 0.5) | [1, 0, 0, 0, 1] != 0)
        arrays.append(extras["action_mask"])
        seen, extras["agent_index"] = seen["observation"], seen["agent_index"]
    policy = run.policy()
    carry = policy.step(seen, None, **extras)[1]
    names = [x.name for x in onnxruntime.InferenceSession("p.onnx").get_inputs()]
    np.savez("feed", **dict(zip(names, arrays + jax.tree.leaves(carry), strict=True)))
    given = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_JAX]))
    for ours, theirs in zip(
        jax.tree.leaves(policy.step(seen, carry, **extras)), given, strict=True
    ):
        np.testing.assert_allclose(theirs, ours, atol=1e-5)


class Attentive(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.avg_pool(nn.Conv(4, (3, 3), 2)(x.transpose(0, 2, 3, 1)), (4, 4), (4, 4))
        x = nn.GroupNorm(2)(nn.leaky_relu(x)).reshape(len(x), -1, 4)
        return nn.softplus(nn.MultiHeadDotProductAttention(2)(x)).mean(1)


@pytest.mark.parametrize(
    "network", ["nature", "resnet", Attentive, f"{EXAMPLES}/torso.py:Residual"]
)
def test_every_network_translates(network):
    space, agent = rl.Box(0, 255, (2, 36, 37), "uint8"), rl.PPO(network=network, hidden_sizes=(4,))
    space = space if "torso" not in str(network) else rl.Box(0, 255, (3,), "uint8")
    model = agent.replace(activation="elu").model(space, rl.Discrete(3), "onnx")

    def inputs(x):
        return rl.Inputs(x[None], None, None, None)

    random = np.random.default_rng(0)
    x = random.integers(0, 256, (2, *space.shape), np.uint8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs(x))
    params = jax.tree.map(lambda p: random.normal(0, 0.05, p.shape).astype("f4"), shapes)
    logits = jax.jit(lambda x: model(params, inputs(x)).logits[0])
    shape, graph = (
        jax.ShapeDtypeStruct((onnx_graph.BATCH, *space.shape), np.uint8),
        onnx_graph.Graph("x"),
    )
    function = jax.make_jaxpr(logits)(shape)
    written = graph.model(
        {"x": shape}, {"y": (graph.call(function, "x")[0], function.out_avals[0])}
    )
    (given,) = onnxruntime.InferenceSession(written.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(given, logits(x), atol=1e-5)


def test_weights_travel_as_npz_and_a_wrong_file_never_replaces_a_good_one(monkeypatch):
    flags = CASES["mlp"] | TINY | dict(total_steps=64)
    rl.train(**flags, learning_rate=0.02, run_dir="r")
    assert export.main(arguments(dict(run_dir="r", out="w.npz"))) == 0
    rl.train(**flags, learning_rate=0, seed=5, init_from="w.npz", run_dir="next")
    old, new = (weights.of_run(Path(name).absolute(), "last") for name in ("r", "next"))
    assert all(np.array_equal(old[n], new[n]) for n in old if n.startswith("learner.params"))

    Path("p.onnx").write_text("earlier")
    monkeypatch.setitem(onnx_graph._SAME, "sub", "Add")
    monkeypatch.setitem(onnx_graph._SAME, "tanh", "Cos")
    with pytest.raises(rl.RunError, match="does not act as the policy does"):
        export.main(["--run_dir=r", "--out=p.onnx"])
    assert Path("p.onnx").read_text() == "earlier"
    assert not list(Path().glob(".*"))
