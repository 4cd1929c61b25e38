"""Each peer in a venv of its own, installed on first use."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
JAX = f"jax=={importlib.metadata.version('jax')}"  # The same as we have.
PEERS = {
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", JAX],  # It needs the older gymnax.
    "sbx": ["torch==2.13.0", "sbx-rl==0.28.0", "tfp-nightly", JAX],
    "sb3": ["torch==2.13.0", "stable-baselines3==2.9.2", "envpool==1.2.5"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium"],
}
NAMES = dict(ours="jaxrl-e2e", sb3="Stable-Baselines3", sbx="SBX", rejax="Rejax", rltools="RLtools")


def python_for(side):
    if side not in PEERS:
        return sys.executable
    home, wanted = HERE.parent / f".venv-{side}", " ".join(PEERS[side])
    python, stamp = home / "bin" / "python", home / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[side]], check=True)
        stamp.write_text(wanted)
    return python
