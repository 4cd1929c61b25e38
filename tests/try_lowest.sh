#!/bin/sh
# Use each command once, with the lowest versions that pyproject.toml allows.
set -eu
PATH=$PWD/.venv-lowest/bin:$PATH
away=$(mktemp -d)
trap 'rm -rf "$away"' EXIT
cd "$away"
export JAX_COMPILATION_CACHE_DIR="$away/cache"
unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing, so each command would do that again.

# It stops itself part of the way, so that the next command has something to resume.
python -c "
import jaxrl_e2e as rl
rl.train('CartPole-v1', num_seeds=2, total_steps='50k', log_every='10k', run_dir='run', callback=lambda _: True)
"
jaxrl-e2e train --run_dir=run
jaxrl-e2e evaluate --run_dir=run --env=gymnasium/CartPole-v1 --episodes=2 --video=play.mp4
jaxrl-e2e evaluate --run_dir=run --episodes=2 --simulations=4
jaxrl-e2e export --run_dir=run --out=policy.onnx
jaxrl-e2e search --env=Pendulum-v1 --agent=sac --gamma='uniform(0.9,1)' --trials=2 --total_steps=2k \
  --hidden_sizes=8 --fresh_seeds=0 --run_dir=search
jaxrl-e2e report search --out=report.html --csv=report.csv
jaxrl-e2e report run --out=curves.pdf --table=scores.tex
python -c "
import jaxrl_e2e as rl, numpy as np, onnxruntime
run = rl.load_run('run')
assert run.summary['status'] == 'finished'
assert min(member['episode_return'] for member in run.summary['members']) > 100
tilts = np.float32([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])
assert onnxruntime.InferenceSession('policy.onnx').run(None, {'observation': tilts})[0].tolist() == [0, 1]
"
