"""The rules of CONTRIBUTING.md that no linter checks."""

import ast
from pathlib import Path

import pytest

import halfstep

ROOT = Path(halfstep.__file__).parent
TREES = {p.relative_to(ROOT).as_posix(): ast.parse(p.read_text()) for p in ROOT.rglob("*.py")}
CORE = {name: tree for name, tree in TREES.items() if not name.startswith("compat/")}
FOR_OLD_PICKLES = {"optim/_optimizers.py", "integrations/_driver.py"}


def nodes(trees, kind):
    found = [(name, n) for name, t in trees.items() for n in ast.walk(t) if isinstance(n, kind)]
    assert found
    return found


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_every_class_says_what_it_is_for():
    classes = nodes(TREES, ast.ClassDef)
    assert [(file, node.name) for file, node in classes if not ast.get_docstring(node)] == []


def test_an_underscore_means_private_to_its_file():
    assert {name for name in CORE if any(map(is_private, name.split("/")))} == FOR_OLD_PICKLES
    imported = [
        (file, alias.name)
        for file, node in nodes(CORE, ast.ImportFrom)
        for alias in node.names
        if node.module.startswith("halfstep") and node.module != "halfstep.compat"
        if is_private(alias.name)
    ]
    assert imported == []


def test_cuda_is_named_only_by_the_device_module_and_the_triton_back_end():
    words = [(file, node.value) for file, node in nodes(CORE, ast.Constant)]
    words += [(file, node.attr) for file, node in nodes(CORE, ast.Attribute)]
    files = {file for file, word in words if word in ("cuda", "is_cuda")}
    assert {file.rpartition("/")[0] for file in files} - {"kernels/gpu"} == {"devices"}


def test_no_module_of_the_core_imports_itself_in_a_circle():
    names = {file: "halfstep." + file[:-3].replace("/", ".") for file in CORE}
    known = set(names.values())  # a package's `__init__` only exports, and is left out
    needs = {name: set() for name in known}
    for file, node in nodes(CORE, ast.ImportFrom):
        needs[names[file]] |= {
            node.module,
            *(f"{node.module}.{a.name}" for a in node.names),
        } & known
    while leaves := {name for name, others in needs.items() if not others}:
        needs = {name: others - leaves for name, others in needs.items() if name not in leaves}
    assert needs == {}


@pytest.mark.parametrize(
    "path", sorted((ROOT.parents[1] / "benchmarks").glob("*.py")), ids=lambda p: p.name
)
def test_benchmarks_do_not_lean_on_the_command_line(path):
    assert "halfstep.cli" not in path.read_text()
