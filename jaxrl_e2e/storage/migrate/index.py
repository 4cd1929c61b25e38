"""Checkpoints that lack orbax's index over the arrays of all processes.

The first release saved none under a path with brackets.
"""

import asyncio
import concurrent.futures
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def with_index(checkpoint: Path) -> Iterator[Path]:
    """A copy of the checkpoint with that index. The original stays as it is."""
    import orbax.checkpoint as ocp
    from etils import epath

    with tempfile.TemporaryDirectory() as view:
        shutil.copytree(checkpoint, view, dirs_exist_ok=True)
        merge = ocp.type_handlers.merge_ocdbt_per_process_files
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A notebook has an event loop.
            thread.submit(
                asyncio.run, merge(epath.Path(view), ocp.type_handlers.get_ts_context(), False)
            ).result()
        yield Path(view)
