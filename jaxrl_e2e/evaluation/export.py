"""`export`: one member as ONNX or as weights, checked against its policy before it is kept."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_e2e import backend
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import masks, sets, spaces
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.core.types import SOLE_TEAM, Array
from jaxrl_e2e.evaluation import trained
from jaxrl_e2e.evaluation.acting import Acting, PolicyInput
from jaxrl_e2e.storage import directory, files, runs, weights
from jaxrl_e2e.system.errors import RunError, UsageError, require
from jaxrl_e2e.system.formatting import readable_bytes, table
from jaxrl_e2e.system.streams import warn

_CHECKED_BATCHES = (1, 64)
MEMORY = "memory"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    run_dir: str | None = setting(None, "The run.", path=True)
    member: int = setting(0, "Which of its members.", low=0)
    team: str | None = setting(
        None, "Which of its teams, if it has several. An .npz file has all by default."
    )
    checkpoint: str = setting("last", "last, best or a step.")
    format: str | None = setting(None, "Default: by --out, else onnx.", choices=("onnx", "npz"))
    out: str | None = setting(
        None, "The file. Default: policy_[TEAM_]MEMBER.FORMAT in the run.", path=True
    )
    trust_code: bool | None = setting(
        None, "Import the run's own network, which ONNX needs. Default: if you trained it here."
    )


class Chosen(NamedTuple):
    """The member to export, with its team's arrays for all members. A team of None is all."""

    run: StoredRun
    team: str | None
    arrays: weights.Weights
    member: int


def export(flags: Export) -> Path:
    if flags.run_dir is None:
        raise UsageError("Name a run, as --run_dir=runs/earlier.")
    run = runs.open_run(flags.run_dir)
    stem = "_".join(filter(None, ["policy", flags.team, str(flags.member)]))
    name = flags.out or run.folder / f"{stem}.{flags.format or 'onnx'}"
    kind, out = check_output(name, flags.format)
    team = None if kind == "npz" and not flags.team else run.choose_team(flags.team)
    arrays = weights.of_run(run.folder, flags.checkpoint, [team] if team else run.teams)
    arrays = weights.of_team(arrays, team) if team else arrays
    details = write(
        Chosen(run, team, arrays, flags.member), trained.Code(flags.trust_code), kind, out
    )
    print(f"Wrote {out} ({readable_bytes(out.stat().st_size)}). {details}")
    return out


def check_output(name: str | Path, kind: str | None) -> tuple[str, Path]:
    """The format, by the name's ending unless it is given, and the path."""
    kind = kind or ("npz" if str(name).lower().endswith(".npz") else "onnx")
    if kind == "onnx":
        require("onnx", "export")
    return kind, directory.check_output("out", name, (f".{kind}",), strict=kind == "npz")


def write(chosen: Chosen, code: trained.Code, kind: str, out: Path) -> str:
    """Write a member in the format `kind`, and return what to say of the file."""
    run, team, arrays, member = chosen
    if arrays["diverged"][weights.check_member(arrays, member)]:
        warn(f"Member {member} diverged. These are its last good weights.")
    with files.output("out", out) as partial:
        if kind == "npz":
            return _write_npz(chosen, partial)
        # Few runtimes have bfloat16.
        run = dataclasses.replace(run, flags=run.flags | {"precision": "float32"})
        portable = trained.from_code(run, team or SOLE_TEAM, arrays, code, backend.PORTABLE)
        return _write_onnx(portable, member, partial)


def _write_npz(chosen: Chosen, path: Path) -> str:
    run, team, arrays, member = chosen
    kept, notes = weights.of_member(arrays, member), weights.notes_of(run, team, arrays, member)
    weights.write_npz(path, kept, notes | weights.notes_for_breeding(run, arrays, member))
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
    if run.spaces.is_masked:
        shapes[spaces.MASK_KEY] = jax.ShapeDtypeStruct((BATCH, actions.size), bool)
    if width := acting.carry_width:
        shapes[MEMORY] = jax.ShapeDtypeStruct((BATCH, width), np.float32)

    def greedy(*arrays: Array) -> list[Array]:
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
    written.metadata_props.add(key="spaces", value=json.dumps(run.spaces.as_json))
    path.write_bytes(written.SerializeToString())
    _check(path.read_bytes(), acting, jax.jit(greedy), list(shapes))
    listed = [("input", *pair) for pair in shapes.items()]
    listed += [("output", name, x) for name, (_, x) in outputs.items()]
    rows = [
        [role, name, x.dtype, str(list(x.shape)).replace(str(BATCH), "batch")]
        for role, name, x in listed
    ]
    return f"In onnxruntime it acts as the policy does.\n{table(rows)}"


def _tensor_names(space: Any, whole: str) -> Any:
    """`observation`, or for its parts such names as `observation.goal.0`."""
    return spaces.map_leaves(lambda path, _: spaces.dotted(path), space, path=whole)


def _check(
    model_bytes: bytes, acting: Acting, greedy: Callable[..., list[Array]], inputs: list[str]
) -> None:
    """Compare the file with `greedy` on random values of the tensors that `inputs` names."""
    runtime = require("onnxruntime", "export")
    session = runtime.InferenceSession(model_bytes, providers=["CPUExecutionProvider"])
    model, actions, random = acting.model, acting.model.head.space, np.random.default_rng(0)

    def draw(path: str, part: spaces.Leaf) -> np.ndarray:
        """Where the normaliser says that observations lie, else anywhere in the space."""
        shape = (max(_CHECKED_BATCHES), *part.shape)
        if isinstance(part, spaces.Discrete):
            return random.integers(part.low, part.high + 1, shape).astype(part.stored_dtype)
        low, high = np.where(part.bounded, part.low, -1), np.where(part.bounded, part.high, 1)
        x = random.uniform(low, high, shape)
        if scaler := model.scalers.get(path):
            newest = -1, *sets.one_item(part).shape  # Of a stack of frames.
            shift, scale = (np.reshape(y, newest)[-1] for y in scaler[:2])
            x = np.clip(shift + random.normal(size=shape) / scale, part.low, part.high)
        return (np.rint(x) if part.stored_dtype.kind == "u" else x).astype(part.stored_dtype)

    observation = jax.tree.leaves(spaces.map_leaves(draw, acting.actor_space))
    feed = dict(zip(inputs, observation, strict=False))
    if spaces.MASK_KEY in inputs:
        mask = random.random((max(_CHECKED_BATCHES), actions.size)) < 0.7
        mask[masks.leaves_no_choice(actions, mask)] = True
        feed[spaces.MASK_KEY] = mask
    with jax.default_matmul_precision("highest"):
        if MEMORY in inputs:  # From rows that are at different steps of their episodes.
            carry = np.zeros((max(_CHECKED_BATCHES), acting.carry_width), np.float32)
            for step in range(1, 5):
                carry = np.array(greedy(*(np.roll(x, step, 0) for x in feed.values()), carry)[-1])
                carry[step::5] = 0
            feed[MEMORY] = carry
        wanted = jax.device_get(greedy(*feed.values()))
    for rows in _CHECKED_BATCHES:
        given = session.run(None, {name: x[:rows] for name, x in feed.items()})
        for ours, theirs in zip(wanted, given, strict=True):
            near = np.isclose(ours[:rows], theirs, rtol=1e-4, atol=1e-3 * np.abs(ours).max())
            # Rounding may turn a near tie between two discrete actions.
            if (~near).reshape(rows, -1).any(1).sum() > (theirs.dtype.kind == "i" and rows > 1):
                raise RunError("The ONNX file does not act as the policy does, so it was not kept.")
