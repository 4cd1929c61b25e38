"""One invocation of training: its devices, its folder, and all that it must release at the end."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxrl_e2e.backend import cluster, devices
from jaxrl_e2e.config import sources
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import OPERATIONAL, Options
from jaxrl_e2e.config.resolve import Given, Request
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import directory, file_names
from jaxrl_e2e.storage.bucket import paths as buckets
from jaxrl_e2e.storage.directory import RunDir
from jaxrl_e2e.system import streams
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.signals import Stopper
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
        stored: The config.json of the run in that folder, or None.
        request: What the user gave. The user's own run is trusted without being asked.
    """

    def __init__(self, request: Request, command: str, cleanup: contextlib.ExitStack):
        self.cleanup, self._command, self.request = cleanup, command, request
        options = settings.make(Options, request.values)
        self.folder = directory.locate(options.run_dir) if options.run_dir else None
        cleanup.enter_context(streams.safe())
        self.stopper = cleanup.enter_context(Stopper(options.max_minutes))
        self.devices = cleanup.enter_context(devices.use(options))
        self.console = Console(silent=options.quiet or not cluster.is_leader())
        self._claim: RunDir | None = None
        cluster.require_same({"whether --run_dir is given": self.folder is not None})
        self.stored = cluster.by_leader(lambda: self._read_stored(claims=not options.dry_run))
        if self.folder and not self.stored:
            _refuse_run_on_other_host(self.folder)
        elif self.folder and self.stored:
            trusts = functools.partial(
                directory.trusts, self.folder, self.stored, options.trust_code
            )
            values = {**request.values, "trust_code": cluster.by_leader(trusts)}
            self.request = request._replace(values=values)

    def read_request(self) -> Given:
        """The request, checked, and with what it inherits from other runs."""
        return weight_sources.read_request(self.request, self.stored)

    def agree_on(self, resolve: Callable[[], Config]) -> Config:
        """The config, once every process has resolved the same one."""
        config = cluster.together(resolve)
        flags = {f"--{name}": x for name, x in config.flags.items() if name not in _PER_PROCESS}
        # An object's hash may cover what rightly differs between hosts, such as a port.
        files = {
            name: x
            for hashes in config.source_files.values()
            for name, x in hashes.items()
            if sources.OBJECT not in hashes
        }
        cluster.require_same(
            flags | {"the population": config.evolution} | config.as_json["versions"] | files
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
                if directory.stored_config(path, self._command):
                    raise UsageError(f"Another process has just started a run in {path}.")
            return str(path)

        folder = cluster.by_leader(claim)
        return self._claim or RunDir(self.folder or Path(folder), is_writer=False)

    def _read_stored(self, claims: bool) -> Json | None:
        """A run that another process is training is refused here, before the slow imports."""
        if self.folder is None:
            return None
        buckets.download(self.folder)
        if directory.stored_config(self.folder, self._command) and claims:
            self._claim = self.cleanup.enter_context(directory.claimed(self.folder))
        return directory.stored_config(self.folder, self._command)


def _refuse_run_on_other_host(folder: Path) -> None:
    """Process 0 has no run in its folder, and would start anew."""
    has_run = cluster.gather((folder / file_names.CONFIG).exists())
    if any(has_run[1:]):
        raise UsageError(
            f"The run in {folder} is on the host of process {has_run.index(True)}, but process 0 "
            "keeps a run's files. Start that host as process 0, or copy the folder to this one."
        )


@contextlib.contextmanager
def start(request: Request, command: str = "train") -> Iterator[Session]:
    """Set up the process for a run of `train` or `evolve`, and afterwards put it back."""
    with contextlib.ExitStack() as cleanup:
        yield Session(request, command, cleanup)
