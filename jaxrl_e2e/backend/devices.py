"""Starting JAX, and choosing the devices that a run may use."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import jax
import jax.extend.backend
from jax.experimental.compilation_cache import compilation_cache

from jaxrl_e2e.backend import accelerator, cluster, cpu, hardware, resources
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn


def has_started() -> bool:
    """Whether JAX's backend has started, after which its devices are fixed."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def keep_to_cpu() -> None:
    """Leave the accelerators to other processes, unless JAX has already started."""
    if not has_started():
        jax.config.update("jax_platforms", "cpu")


def reserve_cores() -> None:
    """Whatever starts JAX next, there will be a CPU device for each core, as training needs."""
    is_set = jax.config.values["jax_num_cpu_devices"] > 0
    if not (has_started() or is_set or "device_count" in os.environ.get("XLA_FLAGS", "")):
        jax.config.update("jax_num_cpu_devices", resources.usable_cores())


@contextlib.contextmanager
def on_cpu() -> Iterator[jax.Device]:
    """Compute on the CPU inside, and start no accelerator. The device stays usable afterwards.

    If JAX has not started, it is left so: a later run still gets all its devices.
    """
    with contextlib.ExitStack() as undo:
        if not has_started():
            undo.callback(jax.config.update, "jax_platforms", jax.config.values["jax_platforms"])
            undo.callback(jax.extend.backend.clear_backends)
            reserve_cores()
            keep_to_cpu()
            with _environment(XLA_FLAGS=with_xla_flags(os.environ.get("XLA_FLAGS", ""))):
                _read_xla_flags()
        has_cpu = "cpu" in jax.extend.backend.backends()
        device = jax.local_devices(backend="cpu" if has_cpu else None)[0]
        with jax.default_device(device):
            yield device


@contextlib.contextmanager
def use(placement: Placement, is_guest: bool = False) -> Iterator[list[jax.Device]]:
    """The devices that the run may use, in every process. Inside, compilations are cached.

    A guest may run beside a live run. It takes a GPU's memory only as it needs it, and turns to the
    CPU if the accelerator admits no second process.
    """
    count, ids = placement.devices, placement.device_ids
    if ids is not None and (not ids or len(set(ids)) < len(ids) or count not in (None, len(ids))):
        raise UsageError("--device_ids must list different devices, as many as --devices if given.")
    if not has_started():
        (_start_as_guest if is_guest else _start)(placement)
    cluster.check_joined(placement)
    with _cached_compilations(), resources.explaining_exhaustion():
        yield _choose(placement)


def with_xla_flags(given: str) -> str:
    """`XLA_FLAGS` with ours added. The user's own values stand."""
    added = (
        f"--{name}={value}"
        for name, value in (cpu.XLA_FLAGS | accelerator.XLA_FLAGS).items()
        if name not in given
    )
    return " ".join([given, *added]).strip()


def _start(placement: Placement) -> None:
    count, ids, given = placement.devices, placement.device_ids, os.environ.get("XLA_FLAGS")
    reserve_cores()
    if count or ids:  # XLA gives each CPU device a thread of its own.
        jax.config.update("jax_num_cpu_devices", 1 + max(ids) if ids else count)
    if placement.platform == "cpu" or placement.target:
        keep_to_cpu()
    elif (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # Callbacks need the CPU.
    gpus = ids or hardware.slurm_gpus(os.environ) if placement.distributed else ids
    gpus = gpus or (tuple(range(count)) if count else None)
    if gpus:  # Other cards get no context, and so lose no memory.
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus[:count])))
    with _environment(XLA_FLAGS=with_xla_flags(given or "")):
        cluster.join(placement, gpus and gpus[:count])
        _local_devices(placement.platform)
        _read_xla_flags()


def _start_as_guest(placement: Placement) -> None:
    variable = "XLA_PYTHON_CLIENT_PREALLOCATE"
    try:
        with _environment(**{variable: os.environ.get(variable, "false")}):
            _start(placement)
    except UsageError as error:
        if placement.platform is not None:
            raise
        warn(f"This runs on the CPU. {error}")
        jax.extend.backend.clear_backends()
        _start(dataclasses.replace(placement, platform="cpu"))


def _read_xla_flags() -> None:
    """XLA reads the variable once, by its first compilation at the latest."""
    jax.jit(lambda x: x).lower(0).compile()


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _cached_compilations() -> Iterator[None]:
    """In the user's cache folder, unless JAX has been given one.

    Several processes get no cache. They share out the choice of GPU kernels, so one that found its
    program in a cache would leave the others waiting for its share.
    """
    values: dict[str, object] = {}
    if jax.process_count() > 1:
        values = {"jax_enable_compilation_cache": False}
    elif jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # Without a cache, a run only starts more slowly.
            resources.cache_folder().mkdir(parents=True, exist_ok=True)
            values = {
                "jax_compilation_cache_dir": str(resources.cache_folder()),
                "jax_persistent_cache_min_compile_time_secs": 0.2,
            }

    def configure(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
            compilation_cache.reset_cache()

    before = {name: jax.config.values[name] for name in values}
    configure(values)
    try:
        yield
    finally:
        configure(before)


def _local_devices(platform: str | None) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise UsageError(hardware.explain_failure(platform, str(error))) from error


def _choose(placement: Placement) -> list[jax.Device]:
    local = _local_devices(placement.platform)
    platform = local[0].platform
    # A GPU keeps its number when others are hidden.
    numbered = {d.local_hardware_id if platform == "gpu" else i: d for i, d in enumerate(local)}
    wanted = placement.device_ids or list(numbered)[: placement.devices]
    if len(wanted) < (placement.devices or 0) or not set(wanted) <= set(numbered):
        flag = f"--devices={placement.devices}"
        if placement.device_ids:
            flag = f"--device_ids={','.join(map(str, wanted))}"
        message = f"{flag}: this process has {platform} devices {list(numbered)}."
        if platform == "cpu":
            message += " JAX had already started; ask for them in the process's first call."
        raise UsageError(message)
    chosen = cluster.gather([numbered[number].id for number in wanted])
    return [device for device in jax.devices(platform) if any(device.id in ids for ids in chosen)]


def unused_hardware(placement: Placement, platform: str) -> list[str]:
    """Warnings about hardware that is present but out of reach."""
    if platform != "cpu":
        return []
    warnings, cores = [], resources.usable_cores()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_hidden |= jax.config.values["jax_platforms"] == "cpu"
    if placement.platform is None and not is_hidden and hardware.is_nvidia_card_present():
        try:
            jax.local_devices(backend="cuda")
        except RuntimeError as error:
            why = hardware.explain_failure("gpu", str(error))
            warnings.append(f"There is an NVIDIA card here, but JAX runs on the CPU. {why}")
    if jax.config.values["jax_num_cpu_devices"] < 0 and jax.local_device_count() == 1 < cores:
        warnings.append(
            "JAX had already started with one CPU device, so members share one core. To use all, "
            f"set JAX_NUM_CPU_DEVICES={cores} before starting Python."
        )
    return warnings
