"""Which of the user's files a file imports. They are read, and never run."""

import ast
import functools
import hashlib
import importlib.util
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Module(NamedTuple):
    name: str  # As it is imported.
    path: Path

    @classmethod
    def of_file(cls, path: Path) -> "Module":
        """A file that is run by its path, outside any package."""
        return cls(
            path.parent.name if path.stem == "__init__" else path.stem.replace(".", "_"), path
        )

    @property
    def file_name(self) -> str:
        """A path such as `physics/orbit.py`, which is the same wherever the project lies."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


def hash_file(path: Path) -> str:
    """The SHA-256 of a file, blind to line endings."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to this one."""
    folders = [Path(__file__).parents[1] / part for part in ("", "envs", "experiments")]
    is_ours = any(Path(file).resolve().is_relative_to(folder.resolve()) for folder in folders)
    return is_ours or "-packages" in file or in_standard_library(file)


def in_standard_library(file: str) -> bool:
    path, home = Path(file).resolve(), Path(sysconfig.get_path("stdlib")).resolve()
    inside = path.is_relative_to(home) and "-packages" not in path.relative_to(home).as_posix()
    return inside or file in ("built-in", "frozen")


def helpers_of(main: Module) -> list[Module]:
    """The user's modules that one imports, directly or not, and even inside a function."""
    folder = main.path.parents[main.name.count(".") + main.is_package]
    found, waiting = {main.path: main}, [main]
    while waiting:
        importer = waiting.pop()
        for name in _imported_names(importer):
            for module in find(name, folder):
                if module.path not in found:
                    found[module.path] = module
                    waiting.append(module)
    return list(found.values())[1:]


def find(name: str, folder: Path) -> Iterator[Module]:
    """The user's files that importing a name runs: its packages, and then itself."""
    top, *rest = name.split(".")
    place = _place_of(top, folder)
    for depth in range(len(rest) + 1) if place else ():
        assert place is not None
        stem = place.joinpath(*rest[:depth])
        files = filter(Path.is_file, (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))
        if path := next(files, None):
            yield Module(".".join([top, *rest[:depth]]), path)


def _place_of(top: str, folder: Path) -> Path | None:
    """A top-level module's path without `.py`. None if it is not the user's."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    location = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    place = Path(location) if location else None
    if place and (is_installed(str(place)) or any(place.parent.glob("*.dist-info"))):
        return None
    if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file() or not place:
        return folder / top
    return place.with_name(place.name.removesuffix(".py"))


def _imported_names(module: Module) -> Iterator[str]:
    package = module.name.split(".")[: None if module.is_package else -1]
    for level, name in _import_statements(module.path.read_bytes()):
        if level <= len(package):
            yield ".".join([*package[: len(package) - level + 1], name]) if level else name


@functools.lru_cache(maxsize=4096)
def _import_statements(source: bytes) -> list[tuple[int, str]]:
    """The leading dots and the name of all that may be a module."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Importing it reports that.
        return []
    return [
        (
            getattr(node, "level", 0),
            ".".join(filter(None, [getattr(node, "module", ""), alias.name])),
        )
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
