#!/bin/sh
# Install a wheel or a URL with no extras into a new venv, and use it from outside the checkout.
set -eu
checkout=$PWD
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"
"${PYTHON:-python3}" -m venv venv
venv/bin/python -m pip install --quiet -c "$checkout/constraints.txt" "$1"
test "$(cat venv/lib/*/site-packages/jaxrl_e2e-*.dist-info/top_level.txt)" = jaxrl_e2e
venv/bin/jaxrl-e2e train --env=CartPole-v1 --num_seeds=2 --total_steps=50k --run_dir=run
venv/bin/jaxrl-e2e check_env --env=gymnasium/CartPole-v1
venv/bin/jaxrl-e2e evaluate --run_dir=run --episodes=10
venv/bin/jaxrl-e2e export --run_dir=run --out=weights.npz
venv/bin/jaxrl-e2e report run 2>&1 | grep 'jaxrl-e2e\[report\]'
venv/bin/jaxrl-e2e export --run_dir=run 2>&1 | grep 'jaxrl-e2e\[export\]'
venv/bin/jaxrl-e2e search --env=CartPole-v1 --gamma='uniform(0.9,1)' 2>&1 | grep 'jaxrl-e2e\[search\]'
venv/bin/python -c "
import jaxrl_e2e as rl
run = rl.load_run('run')
assert min(member['episode_return'] for member in run.summary['members']) > 100
assert run.policy().act([0, 0, 0.1, 1]) == 1
"
