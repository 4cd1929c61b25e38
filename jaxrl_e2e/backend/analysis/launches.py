"""The kernel launches of a program that was compiled for a GPU, counted from its optimised HLO.

A launch takes microseconds however little it computes, so their number bounds a small run's speed.
"""

import re
from typing import NamedTuple

import jax

# The names of `jax.named_scope` around the loops whose turns are reported.
ENV_STEPS, GRADIENT_STEPS = "env_steps", "gradient_steps"
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_NO_LAUNCH |= {"after-all", "add-dependency", "opt-barrier"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r" = .*?[\])}] ([a-z][a-z-]*)\((.*)")
_CALLED = re.compile(r"(?:body|to_apply|_computations?)=\{?((?:%?[\w.-]+(?:, (?=%))?)+)")
_TURNS = re.compile(r"known_trip_count\W+n\W+(\d+)")


class Launches(NamedTuple):
    """A branch counts as its longest side, and a loop whose length depends on data as one turn.

    Attributes:
        total: All of them.
        env_steps: Those in the loops of rollouts. Learning beside a host env's steps is not.
        gradient_steps: Those in the loops of learning.
        waits: Branches and loops of unknown length, at which the card waits for its host.
    """

    total: int = 0
    env_steps: int = 0
    gradient_steps: int = 0
    waits: int = 0


def of(compiled: jax.stages.Compiled) -> Launches:
    return in_text(compiled.as_text() or "")


def in_text(hlo: str) -> Launches:
    bodies = {"ENTRY" if entry else name: body for entry, name, body in _COMPUTATION.findall(hlo)}

    def count(name: str, outer_scope: str | None) -> Launches:
        parts = [Launches()]
        for operation, rest in _INSTRUCTION.findall(bodies[name]):
            scopes = re.findall(f"{ENV_STEPS}|{GRADIENT_STEPS}", rest.partition("op_name=")[2])
            scope = scopes[-1] if scopes else outer_scope
            if operation in ("while", "conditional", "call"):
                called = re.findall(r"[\w.-]+", " ".join(_CALLED.findall(rest)))
                turns = _TURNS.search(rest)
                longest = max(count(inner, scope) for inner in called)
                parts.append(Launches(*(x * int(turns[1] if turns else 1) for x in longest)))
                parts.append(Launches(waits=operation != "call" and not turns))
            elif operation not in _NO_LAUNCH and not operation.endswith("-done"):
                parts.append(Launches(1, scope == ENV_STEPS, scope == GRADIENT_STEPS))
        return Launches(*map(sum, zip(*parts, strict=True)))

    return count("ENTRY", None)
