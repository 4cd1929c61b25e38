"""`--wandb`: the metric rows, live in Weights & Biases."""

import os
import shutil
from pathlib import Path
from typing import Any

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.storage.metric_log import Row
from jaxrl_e2e.storage.scores import iqm
from jaxrl_e2e.storage.tensorboard import MEMBERS
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import UsageError, require
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.base import Hook, Start, View


class WandbLog(Hook):
    """One W&B run per run directory: each column's IQM, and the first members by number."""

    def __init__(self, start: Start):
        self._run: Any = None
        cluster.by_leader(lambda: self._open(start.config, start.run_dir.path))

    def _open(self, config: Config, folder: Path) -> None:
        wandb = require("wandb", "wandb")
        entity, _, project = str(config.options.wandb).rpartition("/")
        offline = os.environ.get("WANDB_MODE") in ("offline", "disabled")
        is_first = not (folder / "wandb").exists()
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project,
                name=folder.name,
                id=_run_id(folder),
                resume=None if offline else "allow",
                dir=os.fspath(folder),
                config=redaction.redact(config.flags),
                reinit="create_new",
                # Its metadata would hold the command line, with any password on it.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
            )
        except Exception as error:
            if is_first:
                shutil.rmtree(folder / "wandb", ignore_errors=True)
            raise UsageError(
                f"Weights & Biases could not start: {error} Run `wandb login`, set "
                "WANDB_MODE=offline, or turn it off with --wandb=."
            ) from error
        # Its own step must always rise, but a resumed run repeats those after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def at_log_point(self, view: View, rows: list[Row]) -> None:
        if self._run is None:
            return
        entry = {"step": view.step}
        for name in rows[0].keys() - {"member", "step"}:
            known = {row["member"]: row[name] for row in rows if row[name] is not None}
            if known:
                entry[name] = iqm(list(known.values()))
            if len(rows) > 1:
                entry |= {f"member_{m}/{name}": x for m, x in known.items() if m < MEMBERS}
        try:
            self._run.log(entry)
        except Exception as error:
            warn(f"Weights & Biases failed, and gets no more rows: {error}. Training goes on.")
            self._run = None

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()


def _run_id(folder: Path) -> str:
    """Kept in the folder, so that a run that has been moved goes on in the same W&B run."""
    path = folder / "wandb" / "id"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(os.urandom(8).hex())
    return path.read_text()
