"""Rejax with its evaluation turned off. `spread` gives each core a share of the seeds."""

import functools
import os
import time

import jax
from turns import FLAGS, serve

if FLAGS.get("spread"):
    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))

import rejax  # noqa: E402  (It starts the backend.)

STEPS, SEEDS = FLAGS["total_steps"], FLAGS.get("num_seeds", 1)


@functools.cache
def compiled():
    common = dict(env=FLAGS["env"], total_timesteps=STEPS, eval_freq=STEPS)
    common |= dict(num_envs=FLAGS["num_envs"], skip_initial_evaluation=True)
    sizes = {"hidden_layer_sizes": FLAGS["hidden_sizes"]}
    if FLAGS["agent"] == "ppo":
        algorithm = rejax.PPO.create(
            num_steps=FLAGS["rollout_length"],
            max_grad_norm=0.5,
            agent_kwargs={"activation": FLAGS["activation"], **sizes},
            **{name: FLAGS[name] for name in ("num_epochs", "num_minibatches", "learning_rate")},
            **common,
        )
    else:  # Its epochs are gradient steps per step of all envs.
        algorithm = rejax.SAC.create(
            batch_size=FLAGS["minibatch_size"],
            buffer_size=FLAGS["replay_size"],
            fill_buffer=0,
            num_epochs=FLAGS["num_envs"],
            agent_kwargs={"activation": "relu"},
            **sizes,  # Its SAC silently ignores them in agent_kwargs.
            **common,
        )
    assert list(algorithm.critic.hidden_layer_sizes) == FLAGS["hidden_sizes"]
    train, keys = algorithm.replace(eval_callback=lambda *_: ()).train, jax.random.PRNGKey(0)
    if SEEDS > 1:
        train, keys = jax.vmap(train), jax.random.split(keys, SEEDS)
    if FLAGS.get("spread"):
        mesh, spec = jax.sharding.Mesh(jax.devices(), "seeds"), jax.P("seeds")
        train = jax.shard_map(train, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        keys = jax.device_put(keys, jax.NamedSharding(mesh, spec))
    began = time.perf_counter()
    return jax.jit(train).lower(keys).compile(), keys, time.perf_counter() - began


def measure():
    train, keys, compiling = compiled()
    began = time.perf_counter()
    jax.block_until_ready(train(keys))
    return STEPS * SEEDS / (time.perf_counter() - began), compiling


serve(measure)
