import ast
import collections
import graphlib
import re
import runpy
import subprocess
import sys

import pytest
from support import TESTS

import jaxrl_e2e as rl

PACKAGE = TESTS.parent / "jaxrl_e2e"
LAYERS = ["system", "core", "backend", "networks", "agents", "program", "envs", "config", "storage"]
LAYERS += ["evaluation", "training", "searching", "report", "api", "experiments"]


def test_every_module_has_a_layer():
    names = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert names == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    paths = (PACKAGE / layer).resolve().rglob("*.py")
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    imported = {
        f"{node.module}.{alias.name}".split(".")[1]
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxrl_e2e")
        for alias in node.names
    }
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def source_modules():
    """Each module's name and file."""
    folders = [(PACKAGE / layer).resolve() for layer in LAYERS]
    return {
        ".".join(
            ["jaxrl_e2e", *path.relative_to(folder.parent).with_suffix("").parts]
        ).removesuffix(".__init__"): path
        for folder in folders
        for path in folder.rglob("*.py")
    }


def test_no_modules_import_each_other():
    modules, imports = source_modules(), {}
    for name, path in modules.items():
        nodes = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
        imports[name] = {x if x in modules else x.rpartition(".")[0] for x in names} & {*modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_no_folder_has_over_sixteen_modules():
    counts = collections.Counter(path.parent for path in source_modules().values())
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_importing_starts_no_backend_defines_no_flag_and_spares_workers_jax():
    code = """
import sys, jaxrl_e2e as rl, jaxrl_e2e.envs.host.worker
assert "jax" not in sys.modules
[getattr(rl, name) for name in rl.__all__]
from absl import flags
from jaxrl_e2e.backend import devices
assert not devices.has_started() and "env" not in flags.FLAGS
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_missing_extra_names_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(rl.UsageError, match=r"pip install 'jaxrl-e2e\[envpool\]'"):
        rl.train("envpool/Pong-v5")


@pytest.mark.parametrize(
    ("script", "page"), [("flags", "flags.md"), ("api", "api.md"), ("notebook", "tutorial.ipynb")]
)
def test_a_generated_page_is_current(script, page):
    docs = TESTS.parent / "docs"
    written = runpy.run_path(docs / f"write_{script}.py")["page"]()
    assert written == (docs / page).read_text("utf-8"), "Run `make docs`."


def test_the_manual_names_only_real_flags_and_links():
    root = TESTS.parent
    flags = set(re.findall(r"--(?:\[no\])?(\w+)", (root / "docs/flags.md").read_text("utf-8")))
    flags |= {f"no{name}" for name in flags} | {"flagfile", "help", "flag", "kl_coef", "publish"}
    for page in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        if page.name not in ("migrating.md", "BUILD.md"):
            assert {
                n for n in re.findall(r"--(\w+)\b(?!-)", text) if n[:3] not in ("xla", "net")
            } <= flags
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ], (
                    page.name,
                    anchor,
                )
