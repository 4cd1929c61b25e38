"""A jaxpr as an ONNX graph, for the operations that networks are made of.

jax2onnx would do this too, but it holds orbax back and patches JAX while it works.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from jax.extend import core
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from jaxrl_e2e.system.errors import UsageError

Shape: TypeAlias = Any  # A `ShapedArray` or `ShapeDtypeStruct`.
Param: TypeAlias = Any  # A parameter of a JAX primitive. JAX does not publish their types.
Ints = Sequence[int] | np.ndarray
OPSET = 18
# Networks are traced with a batch of this prime, and each multiple of it becomes a dynamic size.
# One of JAX's symbolic sizes would break any network that calls len().
BATCH = 1_000_003
_SAME = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "pow")},
    **{name: name.title() for name in ("sign", "floor", "ceil", "and", "or", "not")},
    **{"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "gt": "Greater"},
    **{"le": "LessOrEqual", "ge": "GreaterOrEqual"},
    **dict.fromkeys(("stop_gradient", "copy"), "Identity"),
}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min", "prod")}
_INNER = ("jaxpr", "call_jaxpr")  # Where jit, custom_jvp and the like keep their function.


def _element(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Values are the names of ONNX tensors."""

    def __init__(self, first_input: str):
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._rows = self.op("Shape", first_input, end=1)

    def model(
        self, inputs: dict[str, Shape], outputs: dict[str, tuple[str, Shape]]
    ) -> onnx.ModelProto:
        """`inputs` are shapes by name, and `outputs` pairs of a value and its shape."""

        def declared(name: str, x: Shape) -> onnx.ValueInfoProto:
            shape = ["batch" if size == BATCH else size for size in x.shape]
            return helper.make_tensor_value_info(name, _element(x.dtype), shape)

        nodes = self._nodes + [
            helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()
        ]
        needed, kept = set(outputs), []
        for node in reversed(nodes):  # Drops the critic.
            if node.output[0] in needed:
                kept.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            kept[::-1],
            "policy",
            [declared(name, x) for name, x in inputs.items()],
            [declared(name, x) for name, (_, x) in outputs.items()],
            [constant for constant in self._constants if constant.name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=8, producer_name="jaxrl-e2e"
        )

    def op(self, kind: str, *inputs: str, **attributes: Param) -> str:
        name = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.op("Cast", x, to=_element(dtype))

    def sizes(self, sizes: Ints) -> str:
        """A vector of sizes, each a number or a multiple of the batch."""
        whole = np.array(sizes, np.int64)
        times = np.where(whole % BATCH, 0, whole // BATCH)
        fixed = self.constant(whole - times * BATCH)
        return (
            self.op("Add", fixed, self.op("Mul", self._rows, self.constant(times)))
            if times.any()
            else fixed
        )

    def reshape(self, x: str, shape: Ints) -> str:
        return self.op("Reshape", x, self.sizes(shape))

    def transpose(self, x: str, order: Ints) -> str:
        order = list(map(int, order))
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def call(self, function: Param, *arguments: str) -> list[str]:
        constants = getattr(function, "consts", ())
        jaxpr = function.jaxpr if hasattr(function, "jaxpr") else function
        values = dict(zip(jaxpr.constvars, map(self.constant, constants), strict=True))
        values |= dict(zip(jaxpr.invars, arguments, strict=True))

        def read(v: Param) -> str:
            return self.constant(v.val, v.aval.dtype) if hasattr(v, "val") else values[v]

        for equation in jaxpr.eqns:
            results = self._translate(equation, *map(read, equation.invars))
            results = [results] if isinstance(results, str) else results
            values |= dict(zip(equation.outvars, results, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def _translate(self, equation: core.JaxprEqn, *xs: str) -> str | list[str]:
        name, params = equation.primitive.name, equation.params
        if name in _SAME:
            return self.op(_SAME[name], *xs)
        if name in _REDUCTIONS:
            axes = self.sizes(params["axes"])
            return self.op(_REDUCTIONS[name], xs[0], axes, keepdims=0, noop_with_empty_axes=1)
        rule: Callable[..., str | list[str]] | None = getattr(self, f"_{name}", None)
        if rule is not None:
            ins, outs = ([v.aval for v in vs] for vs in (equation.invars, equation.outvars))
            return rule(*xs, ins=ins, outs=outs, out=outs[0], **params)
        if inner := params.keys() & _INNER:
            return self.call(params[inner.pop()], *xs)
        raise UsageError(
            f"The network uses the operation '{name}', which cannot be written as ONNX. "
            "Use --format=npz, or rl.load_policy."
        )

    # ---- One rule per JAX primitive. `ins` and `out` have the shapes and dtypes.

    def _ne(self, a: str, b: str, **_: object) -> str:
        return self.op("Not", self.op("Equal", a, b))

    def _rsqrt(self, x: str, **_: object) -> str:
        return self.op("Reciprocal", self.op("Sqrt", x))

    def _square(self, x: str, **_: object) -> str:
        return self.op("Mul", x, x)

    def _expm1(self, x: str, out: Shape, **_: object) -> str:
        return self.op("Sub", self.op("Exp", x), self.constant(1, out.dtype))

    def _log1p(self, x: str, out: Shape, **_: object) -> str:
        return self.op("Log", self.op("Add", x, self.constant(1, out.dtype)))

    def _erfc(self, x: str, out: Shape, **_: object) -> str:
        return self.op("Sub", self.constant(1, out.dtype), self.op("Erf", x))

    def _integer_pow(self, x: str, y: int, out: Shape, **_: object) -> str:
        return self.op("Pow", x, self.constant(y, out.dtype))

    def _convert_element_type(self, x: str, out: Shape, **_: object) -> str:
        return self.cast(x, out.dtype)

    def _select_n(self, which: str, no: str, yes: str, out: Shape, **_: object) -> str:
        if out.dtype == bool:  # Runtimes lack Where on booleans.
            otherwise = self.op("And", self.op("Not", which), no)
            return self.op("Or", self.op("And", which, yes), otherwise)
        return self.op("Where", self.cast(which, bool), yes, no)

    def _reduce_or(self, x: str, axes: Ints, **_: object) -> str:
        most = self.op("ReduceMax", self.cast(x, np.int32), self.sizes(axes), keepdims=0)
        return self.cast(most, bool)

    def _cumsum(self, x: str, axis: int, reverse: bool, **_: object) -> str:
        return self.op("CumSum", x, self.constant(axis, np.int64), reverse=int(reverse))

    def _argmax(self, x: str, axes: Ints, out: Shape, **_: object) -> str:
        return self.cast(self.op("ArgMax", x, axis=axes[0], keepdims=0), out.dtype)

    def _reshape(self, x: str, out: Shape, dimensions: Param = None, **_: object) -> str:
        return self.reshape(self.transpose(x, dimensions or ()), out.shape)

    def _squeeze(self, x: str, out: Shape, **_: object) -> str:
        return self.reshape(x, out.shape)

    def _transpose(self, x: str, permutation: Ints, **_: object) -> str:
        return self.transpose(x, permutation)

    def _broadcast_in_dim(
        self, x: str, ins: list[Shape], out: Shape, broadcast_dimensions: Ints, **_: object
    ) -> str:
        given = dict(zip(broadcast_dimensions, ins[0].shape, strict=True))
        shape = tuple(given.get(axis, 1) for axis in range(out.ndim))
        x = self.reshape(x, shape)
        return x if shape == out.shape else self.op("Expand", x, self.sizes(out.shape))

    def _iota(self, out: Shape, dimension: int, **_: object) -> str:
        end = self.reshape(self.sizes([out.shape[dimension]]), ())
        steps = self.op("Range", self.constant(0, np.int64), end, self.constant(1, np.int64))
        shape = [size if axis == dimension else 1 for axis, size in enumerate(out.shape)]
        return self.op(
            "Expand", self.reshape(self.cast(steps, out.dtype), shape), self.sizes(out.shape)
        )

    def _concatenate(self, *xs: str, dimension: int, **_: object) -> str:
        return self.op("Concat", *xs, axis=dimension)

    def _stack(self, *xs: str, axis: int, **_: object) -> str:
        return self.op(
            "Concat", *(self.op("Unsqueeze", x, self.sizes([axis])) for x in xs), axis=axis
        )

    def _unstack(self, x: str, ins: list[Shape], axis: int, **_: object) -> list[str]:
        rows = range(ins[0].shape[axis])
        return [self.op("Gather", x, self.constant(i, np.int64), axis=axis) for i in rows]

    def _slice(
        self, x: str, start_indices: Ints, limit_indices: Ints, strides: Param, **_: object
    ) -> str:
        axes = range(len(start_indices))
        parts = start_indices, limit_indices, axes, strides or [1 for _ in axes]
        return self.op("Slice", x, *map(self.sizes, parts))

    def _split(self, x: str, sizes: Ints, axis: int, **_: object) -> list[str]:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.op("Slice", x, *(self.sizes([n]) for n in (a, b, axis))) for a, b in bounds]

    def _pad(self, x: str, value: str, padding_config: Param, **_: object) -> str:
        before, after, between = zip(*padding_config, strict=True)
        _require(not any(between), "padding between elements")
        return self.op("Pad", x, self.sizes([*before, *after]), value)

    def _gather(
        self,
        x: str,
        index: str,
        ins: list[Shape],
        out: Shape,
        dimension_numbers: Param,
        slice_sizes: Ints,
        **_: object,
    ) -> str:
        axis, *others = dimension_numbers.start_index_map
        picked = range(axis, axis + ins[1].ndim - 1)
        whole = tuple(1 if i == axis else size for i, size in enumerate(ins[0].shape))
        kept = tuple(i for i in range(out.ndim) if i not in picked)
        plain = tuple(slice_sizes) == whole and tuple(dimension_numbers.offset_dims) == kept
        _require(plain and not others, "indexing along several axes")
        return self.op("Gather", x, self.reshape(index, ins[1].shape[:-1]), axis=axis)

    def _dot_general(
        self, a: str, b: str, ins: list[Shape], dimension_numbers: Param, **_: object
    ) -> str:
        (sum_a, sum_b), (each_a, each_b) = dimension_numbers
        if ins[1].ndim == 2 and (*sum_a, *sum_b, *each_a) == (ins[0].ndim - 1, 0):
            return self.op("MatMul", a, b)
        left = [chr(ord("a") + i) for i in range(ins[0].ndim)]
        paired = dict(zip((*sum_b, *each_b), (*sum_a, *each_a), strict=True))
        right = [left[paired[i]] if i in paired else chr(ord("n") + i) for i in range(ins[1].ndim)]
        result = [left[i] for i in each_a] + [
            c for c in left + right if (left + right).count(c) == 1
        ]
        return self.op(
            "Einsum", a, b, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}"
        )

    def _conv_general_dilated(
        self, x: str, kernel: str, dimension_numbers: Param, **p: Param
    ) -> str:
        _require(set(p["lhs_dilation"]) == {1}, "a transposed convolution")
        of_x, of_kernel, of_result = dimension_numbers
        result = self.op(
            "Conv",
            self.transpose(x, of_x),
            self.transpose(kernel, of_kernel),
            strides=p["window_strides"],
            pads=np.transpose(p["padding"]).ravel().tolist(),
            dilations=p["rhs_dilation"],
            group=p["feature_group_count"],
        )
        return self.transpose(result, np.argsort(of_result))

    def _reduce_window_max(self, x: str, **p: Param) -> str:
        return self._pooled("MaxPool", x, p)

    def _reduce_window_sum(self, x: str, out: Shape, **p: Param) -> str:
        mean = self._pooled("AveragePool", x, p, count_include_pad=1)
        return self.op("Mul", mean, self.constant(np.prod(p["window_dimensions"]), out.dtype))

    def _pooled(self, kind: str, x: str, p: Param, **attributes: Param) -> str:
        window = p["window_dimensions"]
        _require(window[0] == window[-1] == 1, "pooling with the channels first")
        order = [0, len(window) - 1, *range(1, len(window) - 1)]
        pooled = self.op(
            kind,
            self.transpose(x, order),
            kernel_shape=window[1:-1],
            strides=p["window_strides"][1:-1],
            pads=np.transpose(p["padding"][1:-1]).ravel().tolist(),
            **attributes,
        )
        return self.transpose(pooled, np.argsort(order))

    def _scan(
        self, *xs: str, jaxpr: Param, length: int, outs: list[Shape], **_: object
    ) -> list[str]:
        """Acting is a sequence of one step, so the body runs once."""
        _require(length == 1, "a loop")
        inner = zip(xs, jaxpr.in_avals, strict=True)
        results = self.call(jaxpr, *(self.reshape(x, to.shape) for x, to in inner))
        return [self.reshape(x, v.shape) for x, v in zip(results, outs, strict=True)]


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UsageError(
            f"The network uses {what}, which cannot be written as ONNX. Use --format=npz."
        )
