import pytest
from support import TINY, config_of, probe, trace_chunk

from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.storage import array_names


def our_types(tree):
    """The named tuples of this package in a tree."""
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple) else ()
    found = {type(tree)} if type(tree).__module__.startswith("jaxrl_e2e") else set()
    return found.union(*map(our_types, children))


@pytest.mark.parametrize("agent", ["ppo", "impala", "pqn", "sac", "dqn"])
def test_every_field_that_is_saved_has_a_pinned_name(agent):
    flags = dict(env=probe("Scenes"), agent=agent, policy_lag=1, normalize_reward=True, **TINY)
    saved = our_types(trace_chunk(config_of(flags)).out_info)
    assert len(saved) >= 8
    assert {cls: set(cls._fields) for cls in saved} == {
        cls: set(array_names.STORED_NAMES.get(cls, ())) for cls in saved
    }


def test_names_come_from_the_table_and_any_key_survives(monkeypatch):
    monkeypatch.setitem(
        array_names.STORED_NAMES,
        EpisodeStats,
        {"score": "s", "length": "n", "is_partial": "p", "cost": "c"},
    )
    assert array_names.named({"a": EpisodeStats(1, (2,))}, "x") == {"x.a.s": 1, "x.a.n.0": 2}
    tree = {"a.b": {"c/d %": 1}, "é": 2}
    assert array_names.nested(array_names.named(tree, "x"), "x") == tree
