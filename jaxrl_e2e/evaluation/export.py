"""`export`: one member as ONNX or as weights, checked against its policy before it is kept."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np

from jaxrl_e2e import backend
from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.core.settings import Json, setting
from jaxrl_e2e.core.types import Array, Tree
from jaxrl_e2e.evaluation import trained
from jaxrl_e2e.evaluation.acting import Acting, PolicyInput
from jaxrl_e2e.evaluation.policy import Policy
from jaxrl_e2e.storage import directory, files, npz_notes, teams, weights
from jaxrl_e2e.system.errors import RunError, UsageError, require
from jaxrl_e2e.system.formatting import readable_bytes, table
from jaxrl_e2e.system.streams import warn

_CHECKED_BATCHES = (1, 64)
MEMORY = "memory"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    run_dir: str | None = setting(None, "The run.", path=True)
    member: int = setting(0, "Which of its members.", low=0)
    team: str | None = setting(None, "Which of its teams, if it has several.")
    checkpoint: str = setting("last", "last, best or a step.")
    format: str | None = setting(None, "Default: by --out, else onnx.", choices=("onnx", "npz"))
    out: str | None = setting(
        None, "The file. Default: policy_[TEAM_]MEMBER.FORMAT in the run.", path=True
    )
    trust_code: bool | None = setting(
        None, "Import the run's own network, which ONNX needs. Default: if you trained it here."
    )


def export(flags: Export) -> Path:
    if flags.run_dir is None:
        raise UsageError("Name a run, as --run_dir=runs/earlier.")
    folder = directory.absolute(flags.run_dir)
    config = directory.read_config(folder)
    team = teams.choose(config, flags.team)
    stem = "_".join(filter(None, ["policy", team, str(flags.member)]))
    name = flags.out or folder / f"{stem}.{flags.format or 'onnx'}"
    kind, out = check_output(name, flags.format)
    arrays = weights.of_run(folder, flags.checkpoint, teams=teams.names_of(config))
    config, arrays = teams.config_of(config, team), teams.arrays_of(arrays, team)
    details = write(folder, config, arrays, trained.Code(flags.trust_code), flags.member, kind, out)
    print(f"Wrote {out} ({readable_bytes(out.stat().st_size)}). {details}")
    return out


def check_output(name: str | Path, kind: str | None) -> tuple[str, Path]:
    """The format, by the name's ending unless it is given, and the path."""
    kind = kind or ("npz" if str(name).lower().endswith(".npz") else "onnx")
    if kind == "onnx":
        require("onnx", "export")
    return kind, directory.check_output("out", name, (f".{kind}",), strict=kind == "npz")


def write(
    folder: Path,
    config: Json,
    arrays: weights.Weights,
    code: trained.Code,
    member: int,
    kind: str,
    out: Path,
) -> str:
    """Write one member of a run's arrays, and return what to say of the file."""
    if arrays["diverged"][weights.check_member(arrays, member)]:
        warn(f"Member {member} diverged. These are its last good weights.")
    with files.output("out", out) as partial:
        if kind == "npz":
            return _write_npz(folder, arrays, config, member, partial)
        # Few runtimes have bfloat16.
        run = trained.from_code(
            folder, config | {"precision": "float32"}, arrays, code, backend.PORTABLE
        )
        return _write_onnx(run, member, partial)


def _write_npz(folder: Path, arrays: weights.Weights, config: Json, member: int, path: Path) -> str:
    kept = weights.of_member(arrays, member)
    weights.write_npz(path, kept, npz_notes.of_member(folder, config, arrays, member))
    with np.load(path) as file:
        if not all(np.array_equal(file[name], x) for name, x in kept.items()):
            raise RunError("The file does not read back as it was written, so it was not kept.")
    step = arrays["step"][member]
    return f"It holds the weights and normalisers of step {step:,}, for --init_from and breed."


def _write_onnx(run: trained.Trained, member: int, path: Path) -> str:
    require("onnxruntime", "export")
    from jaxrl_e2e.evaluation.onnx_graph import BATCH, Graph

    acting, params = Acting.of(run, member), run.member(member).params
    space, actions = acting.actor_space, acting.model.head.space
    names = _tensor_names(space, "observation")
    shapes = {
        name: jax.ShapeDtypeStruct((BATCH, *part.shape), part.stored_dtype)
        for name, part in zip(jax.tree.leaves(names), spaces.leaves(space), strict=True)
    }
    if run.config["spaces"]["masked"]:
        shapes[spaces.MASK_KEY] = jax.ShapeDtypeStruct((BATCH, actions.size), bool)
    if width := acting.carry_width:
        shapes[MEMORY] = jax.ShapeDtypeStruct((BATCH, width), np.float32)

    def greedy(*arrays: Array) -> Tree:
        given = dict(zip(shapes, arrays, strict=True))
        inputs = PolicyInput(
            jax.tree.map(given.get, names), given.get(spaces.MASK_KEY), given.get(MEMORY)
        )
        action, carry = acting.step(params, inputs)
        return jax.tree.leaves((spaces.as_traced_action(actions, action), carry))

    with jax.enable_x64(False):
        function, graph = jax.make_jaxpr(greedy)(*shapes.values()), Graph(next(iter(shapes)))
    results = zip(graph.call(function, *shapes), function.out_avals, strict=True)
    parts = jax.tree.leaves(_tensor_names(getattr(actions, "parts", actions), "action"))
    outputs = dict(zip((*parts, f"next_{MEMORY}"), results, strict=False))
    written = graph.model(shapes, outputs)
    written.metadata_props.add(key="spaces", value=json.dumps(run.config["spaces"]))
    path.write_bytes(written.SerializeToString())
    _check(path.read_bytes(), run, member, names)
    listed = [("input", *pair) for pair in shapes.items()]
    listed += [("output", name, x) for name, (_, x) in outputs.items()]
    rows = [
        [role, name, x.dtype, str(list(x.shape)).replace(str(BATCH), "batch")]
        for role, name, x in listed
    ]
    return f"In onnxruntime it acts as the policy does.\n{table(rows)}"


def _tensor_names(space: Tree, whole: str) -> Tree:
    """`observation`, or for its parts such names as `observation.goal.0`."""
    return spaces.map_leaves(
        lambda path, _: re.sub(r"\['?(.*?)'?\]", r".\1", path), space, path=whole
    )


def _check(model_bytes: bytes, run: trained.Trained, member: int, names: Tree) -> None:
    """Compare the file with the policy, on random inputs."""
    runtime = require("onnxruntime", "export")
    session = runtime.InferenceSession(model_bytes, providers=["CPUExecutionProvider"])
    acting, policy, random = Acting.of(run, member), Policy(run, member), np.random.default_rng(0)
    space, model, actions = acting.actor_space, acting.model, acting.model.head.space

    def draw(path: str, part: spaces.Leaf) -> np.ndarray:
        """Where the normaliser says that observations lie, else anywhere in the space."""
        shape = (max(_CHECKED_BATCHES), *part.shape)
        if isinstance(part, spaces.Discrete):
            return random.integers(part.low, part.high + 1, shape).astype(part.stored_dtype)
        low, high = np.where(part.bounded, part.low, -1), np.where(part.bounded, part.high, 1)
        x = random.uniform(low, high, shape)
        if scaler := model.scalers.get(path):
            shift, scale = (np.reshape(y, (-1, *part.shape))[-1] for y in scaler[:2])  # Of a stack.
            x = np.clip(shift + random.normal(size=shape) / scale, part.low, part.high)
        return (np.rint(x) if part.stored_dtype.kind == "u" else x).astype(part.stored_dtype)

    observation, carry = spaces.map_leaves(draw, space), None
    extras: Json = {}
    feed = dict(zip(jax.tree.leaves(names), jax.tree.leaves(observation), strict=True))
    if run.config["spaces"]["masked"]:
        mask = random.random((max(_CHECKED_BATCHES), actions.size)) < 0.7
        mask[masks.leaves_no_choice(actions, mask)] = True
        feed[spaces.MASK_KEY] = extras[spaces.MASK_KEY] = mask
    if run.config["agent_index"]:
        observation, extras["agent_index"] = observation["observation"], observation["agent_index"]
    with jax.default_matmul_precision("highest"):
        if acting.carry_width:  # From rows that are at different steps of their episodes.
            for step in range(4):
                shuffled = jax.tree.map(lambda x, step=step: np.roll(x, step + 1, 0), observation)
                carry = np.array(policy.step(shuffled, carry, **extras)[1])
                carry[1 + step :: 5] = 0
            feed[MEMORY] = carry
        wanted = jax.tree.leaves(policy.step(observation, carry, **extras))
    for rows in _CHECKED_BATCHES:
        given = session.run(None, {name: x[:rows] for name, x in feed.items()})
        for ours, theirs in zip(wanted, given, strict=True):
            near = np.isclose(ours[:rows], theirs, rtol=1e-4, atol=1e-3 * np.abs(ours).max())
            # Rounding may turn a near tie between two discrete actions.
            if (~near).reshape(rows, -1).any(1).sum() > (theirs.dtype.kind == "i" and rows > 1):
                raise RunError("The ONNX file does not act as the policy does, so it was not kept.")
