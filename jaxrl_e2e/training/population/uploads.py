"""Reading the .npz files that strangers send to `breed`. Nothing in them is trusted."""

import dataclasses
import json
import os
import statistics
import zipfile
from collections.abc import Collection, Sequence

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config import inheritance
from jaxrl_e2e.config.options import CODE_FLAGS, Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import weights
from jaxrl_e2e.system.errors import UsageError

_MOST_GENERATIONS = 10**6


@dataclasses.dataclass
class Upload:
    """One file.

    Attributes:
        name: As it was given.
        refused: Why it cannot be a parent, if so.
        arrays: Its weights and normalisers.
        notes: Its flags, score and descent, as `export` wrote them.
        score: By which it is ranked.
    """

    name: str
    refused: str | None = None
    arrays: weights.Weights = dataclasses.field(default_factory=dict)
    notes: Json = dataclasses.field(default_factory=dict)
    score: float | None = None

    @property
    def id(self) -> str:
        return weights.digest(self.arrays)

    @property
    def network(self) -> str:
        """What must be equal for weights to stand in for each other."""
        shapes = {name: [x.shape, x.dtype.name] for name, x in self.arrays.items()}
        flags = self.notes["flags"]
        code = [short_name(flags.get(name)) for name in ("env", "agent", "network")]
        deciding = {name: flags.get(name) for name in inheritance.names(Agent) if name != "network"}
        notes = [self.notes.get(name) for name in ("divisors", "teams", "source_files")]
        deciding["teams"] = json.dumps(flags.get("teams"))  # In its own order.
        return json.dumps([shapes, deciding, notes, code], sort_keys=True)


def short_name(name: object) -> str:
    """A user's file lies somewhere else on every machine."""
    return str(name).rpartition("/")[2].rpartition("\\")[2]


def read(name: str, most_bytes: int) -> Upload:
    try:
        size = os.path.getsize(name)
        if size <= most_bytes:
            with zipfile.ZipFile(name) as archive:
                size = max(size, sum(entry.file_size for entry in archive.infolist()))
        if size > most_bytes:
            return Upload(name, f"it holds {size:,} bytes, which is above --max_megabytes")
        arrays, notes = weights.read_npz(name)
        bad = weights.not_finite(arrays)
    except Exception as error:  # Decompression and NumPy's parser raise many kinds.
        return Upload(name, f"it is damaged ({type(error).__name__}: {str(error)!r:.100})")
    if not any(".params." in x for x in arrays):
        return Upload(name, "it holds no weights")
    if bad:
        return Upload(name, f"{bad!r:.80} is not finite")
    if not _is_well_formed(notes):
        return Upload(name, "its notes are missing or damaged; export it again with this version")
    if notes["flags"].get("team") and "teams" not in notes:
        return Upload(name, "it holds only one of several teams; export it without --team")
    return Upload(name, None, arrays, notes, notes["score"])


def _is_well_formed(notes: Json) -> bool:
    kinds = dict(flags=dict, descent=dict, measure=str, score=int | float | None)
    if not all(isinstance(notes.get(name, ()), kind) for name, kind in kinds.items()):
        return False
    generation, parents = (notes["descent"].get(name) for name in ("generation", "parents"))
    texts = [notes["measure"], *map(settings.text_of, notes["flags"].values())]
    return (
        type(generation) is int
        and 0 <= generation < _MOST_GENERATIONS
        and isinstance(parents, list)
        and all(isinstance(parent, str) for parent in parents)
        and all(isinstance(notes["flags"].get(name), str) for name in CODE_FLAGS)
        and all(text.isprintable() for text in texts)  # Each becomes a line of a flagfile.
        and abs(notes["score"] or 0) < 1e38  # False for NaN too.
    )


def usable(uploads: Sequence[Upload]) -> list[Upload]:
    return [upload for upload in uploads if upload.refused is None]


def refuse_misfits(uploads: Sequence[Upload], given: Json, agent: type) -> None:
    """Keep the commonest network among those that fit the server's flags, and each file once."""
    for upload in usable(uploads):
        for name in given.keys() & {"env", "agent", "network", "hidden_sizes"}:
            theirs = upload.notes["flags"].get(name)
            if given[name] != "auto" and short_name(theirs) != short_name(given[name]):
                upload.refused = f"it is of another network: its --{name} is {theirs!r:.80}"
        try:
            for cls in (Options, agent):
                settings.read_all(cls, upload.notes["flags"])
        except Exception as error:
            upload.refused = upload.refused or f"its flags are not valid ({str(error)!r:.120})"
    seen: dict[str, str] = {}
    for upload in usable(uploads):
        if (first := seen.setdefault(upload.id, upload.name)) is not upload.name:
            upload.refused = f"it has the same weights as {first}"
    network = commonest([upload.network for upload in usable(uploads)])
    for upload in usable(uploads):
        if upload.network != network:
            upload.refused = (
                "it is of another network, env or version of the code than most of the files"
            )


def commonest(values: Sequence[object]) -> object:
    """Of equals, the first. A dict keeps its order, which decides whom `--teams` matches."""
    texts = [json.dumps(x, sort_keys=True) for x in values]
    return values[texts.index(statistics.mode(texts))] if values else None


def common_flags(uploads: Sequence[Upload], given: Collection[str]) -> Json:
    """For each flag that is not given, the value of most files. No single file can set one.

    Where floats differ, their median serves.
    """
    each, flags = [upload.notes["flags"] for upload in uploads], {}
    for name in dict.fromkeys(name for of_file in each for name in of_file):
        values = [of_file.get(name) for of_file in each]
        if name in weights.OF_ONE_RUN or name in given:
            continue
        if values.count(value := commonest(values)) > len(values) / 2:
            flags[name] = value
        elif all(isinstance(x, float) for x in values):
            flags[name] = statistics.median_low(values)
        else:
            raise UsageError(
                f"No value of {name!r:.60} is in most of the files. Give it as a flag."
            )
    return {name: x for name, x in flags.items() if x is not None}
