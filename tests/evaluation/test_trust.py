"""A run directory is data, and secrets stay where they were given."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from support import EXAMPLES, TINY, arguments, contents, edit_config, make_env, probe, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import references
from jaxrl_e2e.evaluation import played_env, trained
from jaxrl_e2e.experiments import evaluate, export, report, search
from jaxrl_e2e.storage import stored_policy
from jaxrl_e2e.system import redaction, usercode

SHORT = dict(total_steps=64, run_dir="r", learning_rate=0.03, **TINY)
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
THEIRS = "open('ran', 'w').close()"


@pytest.fixture(autouse=True)
def forgets_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


def notebook_network():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x["observation"]["vector"] if isinstance(x, dict) else x
            return nn.Dense(5)(x.reshape(len(x), -1))

    return Net


@pytest.mark.slow
def test_a_notebooks_policy_acts_in_any_process_and_exports_from_the_notebook(monkeypatch):
    class Contrary(rl.PPO):
        shift: float = 1.0

        def act(self, model, params, inputs, noise):
            action, *rest = super().act(model, params, inputs, noise)
            return jnp.where(self.shift > 0, 2 - action, action), *rest

    net = notebook_network()
    run = rl.train(probe("Drift"), Contrary(network=net, shift=[1.0, -1.0]), **SHORT)
    real = [rl.load_policy("r", m, network=net, agent=Contrary) for m in (0, 1)]
    code = f"""
import json, jaxrl_e2e as rl
policies = [rl.load_policy("r", m, trust_code=False) for m in (0, 1)]
x = {OBSERVATIONS.tolist()}
print(json.dumps([[p.act(x).tolist(), p.value(x).tolist(), p.act(x[0]).item()] for p in policies]))
"""
    for policy, (actions, values, single) in zip(
        real, json.loads(subprocess.check_output([sys.executable, "-c", code])), strict=True
    ):
        assert actions == policy.act(OBSERVATIONS).tolist()
        assert single == actions[0]
        np.testing.assert_allclose(values, policy.value(OBSERVATIONS), rtol=1e-4, atol=1e-6)
    assert set(run.policy().act(np.zeros((100, 3)), greedy=False)) == {0, 1, 2}
    session = onnxruntime.InferenceSession(run.policy().export("p.onnx"))
    np.testing.assert_array_equal(
        session.run(None, {"observation": OBSERVATIONS})[0], real[0].act(OBSERVATIONS)
    )
    monkeypatch.setattr(stored_policy, "defined_here", {})
    assert evaluate.main(["--run_dir=r", "--episodes=3"]) == 0
    with pytest.raises(rl.UsageError, match="give it to rl.load_policy as"):
        export.main(["--run_dir=r"])


@pytest.mark.parametrize("agent", ["impala", "pqn", "sac"])
@pytest.mark.slow
def test_a_stored_policy_has_masks_memory_and_dicts(agent):
    flags = dict(replay_size=64) if agent == "sac" else dict(memory="lstm", memory_size=3)
    net = notebook_network()
    rl.train(probe("Kitchen"), agent, network=net, agent_index=True, **SHORT, **flags)
    observation = {"vector": OBSERVATIONS[:3, :2], "image": np.zeros((3, 2, 6, 6))}
    observation["nested"] = np.zeros(3), {"pair": np.zeros((3, 2))}
    extras = dict(agent_index=np.arange(3), action_mask=np.eye(5)[[4, 2, 0]] + np.eye(5)[1])
    results = []
    for policy in (rl.load_policy("r"), rl.load_policy("r", network=net)):
        carry = policy.step(observation, None, **extras)[1]
        action, after = policy.step(observation, carry, first=[True, False, False], **extras)
        results.append([action, policy.value(observation, after, **extras)])
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_policy_imports_a_file_only_when_it_must_and_may(capsys, monkeypatch):
    torso = Path(shutil.copy(EXAMPLES / "torso.py", "mine.py"))
    action = (
        rl.train(probe("Drift"), network="mine.py:Residual", **SHORT).policy().act(OBSERVATIONS)
    )
    torso.write_text(f"{torso.read_text()}\n{THEIRS}")
    assert (rl.load_policy("r").act(OBSERVATIONS) == action).all()
    assert report.main(["r"]) == 0
    with pytest.raises(rl.UsageError, match="--notrust_code"):
        export.main(["--run_dir=r", "--notrust_code"])
    stored = Path("r/policy.jaxexport").read_bytes()
    Path("r/policy.jaxexport").write_bytes(stored[:-1])
    with pytest.raises(rl.UsageError, match="missing or damaged"):
        rl.load_policy("r")
    assert not Path("ran").exists()

    Path("r/policy.jaxexport").write_bytes(stored)
    monkeypatch.setattr("jax.export.deserialize", lambda _: 1 / 0)  # As a later JAX may.
    assert (rl.load_policy("r").act(OBSERVATIONS) == action).all()
    assert f"Importing {torso.absolute()}:Residual" in capsys.readouterr().err


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return rl.train("CartPole-v1", **SHORT | dict(run_dir=tmp_path_factory.mktemp("r"))).run_dir


@pytest.fixture
def strangers(plain_run):
    shutil.copytree(plain_run, "r")
    Path("theirs.py").write_text(f"{THEIRS}\nfrom os import makedirs")
    yield
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "edit",
    [
        dict(base_agent="theirs.py:A"),
        dict(network="theirs.py:A"),
        dict(agent="theirs.py:A", own_network=True),
    ],
)
def test_a_policy_runs_no_file_that_a_config_names(strangers, edit):
    edit_config("r", **edit)
    with pytest.raises(rl.UsageError):
        rl.load_policy("r")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "env",
    [
        "os:makedirs",
        "posix:mkdir",
        "pathlib:Path.mkdir",
        f"{os.__file__}:makedirs",
        "theirs.py:makedirs",
        "gymnasium.envs.registration:importlib.import_module",
        "gymnasium/this:Env-v0",
        "jaxrl_e2e.system.usercode:load",
    ],
)
def test_a_config_calls_nothing_of_pythons_or_ours(strangers, env):
    edit_config("r", env=env, env_kwargs={"name": "made"})
    with pytest.raises(rl.UsageError, match="never run as an env"):
        evaluate.main(["--run_dir=r", "--trust_code"])
    with pytest.raises(rl.UsageError, match="never run as an env"):
        rl.train(run_dir="r", total_steps=128, trust_code=True)


NAMED = [
    *({role: "theirs.py:A"} for role in ("env", "agent", "network", "optimizer")),
    {"env": "<python> /../theirs.py:A"},
    {"env_python": "./theirs.py"},
    {"env": "unity/theirs.py"},
    {"env_kwargs": {"url": "https://sim.invalid/${HOME}"}},
    {"wandb": "their/project"},
]


@pytest.mark.parametrize("edit", NAMED, ids=str)
def test_what_a_strangers_run_names_is_refused(strangers, edit):
    edit_config("r", **edit)
    refusal = f"only your own runs may use.*--trust_code.*--{next(iter(edit))}"
    with pytest.raises(rl.UsageError, match=refusal):
        rl.train(run_dir="r", total_steps=128)
    if edit.keys() <= {"env", "env_python", "env_kwargs"}:
        is_object = edit.get("env", "").startswith(usercode.IN_MEMORY)
        with pytest.raises(rl.UsageError, match="as an object" if is_object else refusal):
            evaluate.main(["--run_dir=r"])
    if "network" in edit:
        with pytest.raises(rl.UsageError, match=refusal):
            rl.train("CartPole-v1", init_from="r")
    assert not Path("ran").exists()


@pytest.mark.parametrize("flags", [{}, {"preset": "none"}])
def test_starting_from_a_strangers_weights_does_not_import_their_agent(strangers, flags):
    edit_config("r", agent="theirs.py:A", own_network=True)
    with pytest.raises(rl.UsageError, match="theirs.py:A, which only your own runs"):
        rl.train("CartPole-v1", init_from="r", **flags)


def test_a_secret_that_is_a_word_of_a_path_leaves_the_path_whole(strangers):
    redaction.remember(["alice"])
    edit_config("r", network="/home/alice/net.py:Net", env_kwargs={"user": "alice"})
    config = rl.load_run("r").config
    assert (config["network"], config["env_kwargs"]) == ("/home/alice/net.py:Net", {"user": "***"})


@pytest.mark.parametrize("consent", [dict(trust_code=True), dict(agent="theirs.py:A")])
def test_code_runs_once_it_is_trusted_or_named(strangers, consent):
    edit_config("r", agent=f"{Path('theirs.py').resolve()}:A")
    with pytest.raises(rl.UsageError, match="Unknown name"):
        rl.train(run_dir="r", total_steps=128, **consent)
    assert Path("ran").exists()


@pytest.mark.parametrize("part", ["flags", "ranges"])
@pytest.mark.parametrize("flag", ["agent", "env_python"])
def test_a_strangers_search_is_refused_too(part, flag):
    shutil.copytree(EXAMPLES.parent / "tests" / "format_1" / "search", "s")
    stored = json.loads(Path("s/config.json").read_text())[part]
    value = "choice(ppo,theirs.py:A)" if part == "ranges" else "theirs.py:A"
    edit_config("s", **{part: stored | {flag: value}})
    given = ["--agent=pqn"] if part == "ranges" else []  # That does not replace a stored range.
    with pytest.raises(rl.UsageError, match="theirs.py:A.*only your own runs"):
        search.main(["--run_dir=s", *given])


def test_ones_own_run_needs_no_step_wherever_it_lies_until_what_it_names_is_edited(monkeypatch):
    def open_env(folder, trust_code=None):
        options = Options(trust_code=trust_code)
        return played_env.env_of(trained.load(folder, "last", trained.Code(), "cpu"), options)[0]

    rl.train(probe("Drift"), **SHORT)
    shutil.move("r", "moved")
    assert open_env("moved") == probe("Drift")
    with pytest.raises(rl.UsageError, match="which --notrust_code forbids"):
        open_env("moved", trust_code=False)
    with monkeypatch.context() as other_user:
        other_user.setenv("XDG_STATE_HOME", os.path.abspath("theirs"))
        with pytest.raises(rl.UsageError, match="only your own runs"):
            open_env("moved")
    edit_config("moved", env_kwargs={"path": "elsewhere"})
    with pytest.raises(rl.UsageError, match="only your own runs"):
        open_env("moved")


def test_a_users_partial_function_is_not_the_standard_library():
    Path("mine.py").write_text("import functools\ndef f(x): pass\nmake = functools.partial(f, 1)")
    assert usercode.load("mine.py:make").args == (1,)


@pytest.mark.parametrize(
    "given",
    [
        {"url": "https://me:s3cr3t@sim.invalid/x"},
        {"url": "https://s3cr3t@sim.invalid/x"},
        {"url": "wss://sim.invalid/?a=1&access_token=s3cr3t"},
        {"server": {"apiKey": "s3cr3t"}},
        {"credentials": {"user": ["s3cr3t"]}},
        {"AWS_SECRET_ACCESS_KEY": "s3cr3t", "db_pass": "s3cr3t"},
        {"headers": ["Authorization: Bearer s3cr3ts3cr3t"]},
        {"dsn": "Server=db;Password=s3cr3t;"},
        '{token: "s3cr3t"',
        {"db_password_2": "s3cr3t", "PasswordOfAdmin": "s3cr3t", "token_1": "s3cr3t"},
    ],
)
def test_secrets_are_found_in_every_usual_form(given):
    assert "s3cr3t" not in str(redaction.redact(given))


HARMLESS = {"max_tokens": 5, "tokenizer": "bpe", "key": "red", "compass": "north", "token": 3}
HARMLESS |= {"goal_token": "top-left", "secret_word": "apple", "password_length": 8}
HARMLESS |= {"password": "${DB}", "url": "https://me:${DB}@sim.invalid", "api_key_file": "key.txt"}


def test_what_is_no_secret_stays():
    assert redaction.redact(HARMLESS) == HARMLESS
    references.refuse_secrets({"env_kwargs": HARMLESS | {"team_token": "red box", "pass": "long"}})


@pytest.mark.parametrize(
    "kwargs",
    [
        {"db_password_2": "plain"},
        {"password": 123456},
        {"server": {"apiKey": "plain"}},
        {"credentials": {"user": ["plain"]}},
        {"sim_token": "plain-4f9a1"},
        {"url": "https://me:plain@sim.invalid/x"},
        {"dsn": "Server=db;Password=plain;"},
        {"key": "ghp_plain0123456789abcdef"},
    ],
    ids=str,
)
def test_a_literal_that_is_plainly_a_secret_is_refused_before_anything_is_written(kwargs):
    choice = f"--env_kwargs=choice({{}},{json.dumps(kwargs)})"
    for start in (
        lambda: rl.train("CartPole-v1", env_kwargs=kwargs),
        lambda: rl.evolve("CartPole-v1", env_kwargs=kwargs),
        lambda: rl.search("CartPole-v1", env_kwargs=kwargs, gamma="uniform(0.5,1)"),
        lambda: search.main(["--env=CartPole-v1", choice]),
    ):
        with pytest.raises(rl.UsageError, match=r"holds a secret.*write \$\{[A-Z_\d]+\}") as caught:
            start()
        assert "plain" not in str(caught.value)
    assert not contents(".")


def test_a_reference_is_read_each_time_that_the_env_is_built(monkeypatch):
    kwargs = {"a": ["${SIM_A}!", "$${SIM_A}", "$SIM_A"]}
    with pytest.raises(
        rl.UsageError, match=r"\$\{SIM_A\}, but that environment variable is not set"
    ):
        make_env("CartPole-v1", kwargs)
    for value in ("first-value", "second-value"):
        monkeypatch.setenv("SIM_A", value)
        assert references.expand(kwargs) == {"a": [f"{value}!", "${SIM_A}", "$SIM_A"]}


def files_with(*secrets):
    texts = contents(".")
    return {path.name for path, text in texts.items() if any(s.encode() in text for s in secrets)}


@pytest.mark.parametrize("workers", [0, 1])
def test_secrets_are_written_and_printed_nowhere(workers, capfd, monkeypatch):
    token, password = f"t0ken-{workers}", f"pa55word-{workers}"
    monkeypatch.setenv("SIM_A", token)
    monkeypatch.setenv("SIM_B", password)
    kwargs = {"api_token": "${SIM_A}", "url": "https://me:${SIM_B}@sim.invalid"}
    with pytest.raises(rl.RunError, match="was refused") as caught:
        rl.train(
            simulator("Leaky"),
            env_kwargs=kwargs,
            env_workers=workers,
            log_every=32,
            **TINY,
            run_dir="r",
        )
    said = str(caught.value) + "".join(capfd.readouterr())
    assert "Sending ***" in said
    assert token not in said
    assert password not in said
    evaluate.main(["--run_dir=r", "--episodes=1", "--env_workers=0", '--env_kwargs={"fails":0}'])
    report.main(["r", "--csv=r.csv"])
    assert files_with(token, password) == set()


@pytest.mark.slow
def test_secrets_stay_out_of_a_searchs_logs_and_of_wandb():
    kwargs = 'choice({"api_token": "${SIM_A}"}, {"api_token": "${SIM_B}", "fails": false})'
    flags = dict(env=simulator("Leaky"), env_kwargs=kwargs, grid=True, workers=1, fresh_seeds=0)
    command = [sys.executable, "-m", "jaxrl_e2e.experiments.search"]
    quiet = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=os.getcwd())
    quiet |= dict(SIM_A="t0ken-a", SIM_B="t0ken-b")
    words = arguments(flags | SHORT | dict(wandb="p"))
    done = subprocess.run(
        [*command, *words], env=os.environ | quiet, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "t0ken" not in done.stdout + done.stderr, done.stderr
    report.main(["r", "--csv=r.csv"])
    assert list(Path().rglob("*.wandb"))
    assert files_with("t0ken") == set()
