"""Four CPU devices, and a compiler that does not optimise: compiling is most of the suite."""

import gc
import os
import tempfile

import psutil
import pytest

from jaxrl_e2e.system.subprocesses import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Parallel workers and subprocesses share it.
    _cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
if "PYTEST_XDIST_WORKER" not in os.environ:  # Where the key is kept that signs the user's own runs.
    _state = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["XDG_STATE_HOME"] = _state.name


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def loopback():
    """JAX's processes and cloud clients listen on, or ask, whatever network there is."""
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.skip("run it through tests/on_loopback.sh")


@pytest.fixture
def start(loopback):
    """Starts two processes that train together, each with its own flags."""
    import support

    started = []

    def start(*each, command="train"):
        started.extend(support.launch_together(*each, command=command))
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def pytest_configure():
    """Some tests start JAX before the product can, and must still match its subprocesses."""
    from jaxrl_e2e.backend import cpu, devices

    ours = cpu.XLA_FLAGS["xla_backend_extra_options"]
    quick_to_compile = (
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        f"--xla_backend_extra_options={ours},xla_cpu_disable_new_fusion_emitters=1"
    )
    os.environ["XLA_FLAGS"] = devices.with_xla_flags(os.environ.get("XLA_FLAGS", quick_to_compile))


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, help="SIGKILLs per agent in the resume test.")
