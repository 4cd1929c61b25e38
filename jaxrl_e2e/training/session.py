"""One invocation of training: its devices, its folder, and all that it must release at the end."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxrl_e2e.backend import cluster, devices
from jaxrl_e2e.config import sources
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import OPERATIONAL, Options
from jaxrl_e2e.config.resolve import Given, Request
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import references, settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import directory, file_names, runs
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.system import streams
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.subprocesses import GC_THRESHOLD
from jaxrl_e2e.training import weight_sources
from jaxrl_e2e.training.output.console import Console

# Processes may differ only in these.
_PER_PROCESS = OPERATIONAL - {"mesh", "log_every", "run_dir", "eval_every", "wandb"}
_PER_PROCESS -= {"env_groups", "xla_options", "deterministic"}


class Session:
    """Get one from `start`.

    Attributes:
        cleanup: Unwound when the session ends.
        stopper: Catches stop signals, and watches `--max_minutes`.
        devices: Those that the run may use, in all processes.
        console: Silent in all processes but the first.
        folder: `--run_dir`, if it is given.
        stored: The run in that folder, or None.
    """

    def __init__(self, request: Request, command: str, cleanup: contextlib.ExitStack):
        self.cleanup, self._command, self._request = cleanup, command, request
        options = settings.make(Options, request.values)
        self.folder = directory.locate(options.run_dir) if options.run_dir else None
        cleanup.enter_context(streams.safe())
        cleanup.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(GC_THRESHOLD)
        self.stopper = cleanup.enter_context(Stopper(options.max_minutes))
        self.devices = cleanup.enter_context(devices.use(options))
        self.console = Console(silent=options.quiet or not cluster.is_leader())
        self._claim: RunDir | None = None
        cluster.require_same({"whether --run_dir is given": self.folder is not None})
        self.stored = self._open(self.folder, claims=not options.dry_run) if self.folder else None

    def read_request(self) -> Given:
        """The request, checked, and with what it inherits from other runs."""
        return weight_sources.read_request(self._request, self.stored)

    def agree_on(self, resolve: Callable[[Given, StoredRun | None], Config]) -> Config:
        """The config for the request and any stored run, once every process has the same one."""
        given = settings.read_all(Options, self._request.values)
        references.refuse_secrets(given, self.stored.flags if self.stored else None)
        config = cluster.together(lambda: resolve(self.read_request(), self.stored))
        flags = {f"--{name}": x for name, x in config.flags.items() if name not in _PER_PROCESS}
        # An object's hash may cover what rightly differs between hosts, such as a port.
        files = {
            name: x
            for hashes in config.source_files.values()
            for name, x in hashes.items()
            if sources.OBJECT not in hashes
        }
        cluster.require_same(
            flags | {"the population": config.evolution} | dict(config.as_stored.versions) | files
        )
        return config

    def claim_folder(self, config: Config) -> RunDir:
        """The run's folder, which is made and locked now if the run is new."""

        def claim() -> str:
            path = self.folder or Path(
                directory.new_folder(config.flags["env"], config.flags["agent"])
            )
            if not self.stored:
                self._claim = self.cleanup.enter_context(directory.claimed(path))
                if runs.has_run(path, self._command):
                    raise UsageError(f"Another process has just started a run in {path}.")
            return str(path)

        folder = cluster.by_leader(claim)
        return self._claim or RunDir(self.folder or Path(folder), is_writer=False)

    def _open(self, folder: Path, claims: bool) -> StoredRun | None:
        """The run that process 0 finds. One in use is refused here, before the slow imports."""

        def read() -> Json | None:
            buckets.download(folder)
            if not runs.has_run(folder, self._command):
                return None
            if claims:
                self._claim = self.cleanup.enter_context(directory.claimed(folder))
            run = runs.open_run(folder)
            return {"record": run.record, "is_own": run.is_own}

        if found := cluster.by_leader(read):
            return StoredRun.of(folder=folder, **found)
        has_run = cluster.gather((folder / file_names.CONFIG).exists())
        if any(has_run[1:]):
            raise UsageError(
                f"The run in {folder} is on the host of process {has_run.index(True)}, but process "
                "0 keeps a run's files. Start that host as process 0, or copy the folder to this "
                "one."
            )
        return None


@contextlib.contextmanager
def start(request: Request, command: str = "train") -> Iterator[Session]:
    """Set up the process for a run of `train` or `evolve`, and afterwards put it back."""
    with contextlib.ExitStack() as cleanup:
        yield Session(request, command, cleanup)
