"""The direction of imports between the layers, and the dependencies that they declare."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from helpers.inputs import REPOSITORY_ROOT

LAYERS = ("kernels", "models", "service")
PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())


def find_imports(layer):
    """Return the dotted name of everything that the source files of `layer` import."""
    names = set()
    for path in (REPOSITORY_ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {prefix + alias.name for alias in node.names}
    return names


def normalize_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.parametrize(("layer", "allowed_layers"), [("kernels", {"kernels"}), ("models", {"kernels", "models"})])
def test_layer_imports_no_higher_layer(layer, allowed_layers):
    imported_layers = {name.split(".")[1] for name in find_imports(layer) if name.startswith("crispseg.")}
    assert imported_layers == allowed_layers


def test_http_worker_does_not_import_pytorch():
    modules = "crispseg.service.processes.http_worker, crispseg.service.http.app, crispseg.service.engine.client"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_pyproject_declares_every_imported_library():
    extras = PYPROJECT["project"]["optional-dependencies"]
    requirements = PYPROJECT["project"]["dependencies"] + extras["ray"] + extras["cvat"]
    declared = set(map(normalize_distribution_name, requirements))
    modules = {name.partition(".")[0] for layer in LAYERS for name in find_imports(layer)}
    distributions = packages_distributions()
    undeclared = [
        module
        for module in modules - sys.stdlib_module_names - {"crispseg"}
        if declared.isdisjoint(map(normalize_distribution_name, distributions.get(module, [module])))
    ]
    assert undeclared == []


def test_pyproject_lists_every_package():
    directories = {path.parent for layer in LAYERS for path in (REPOSITORY_ROOT / layer).rglob("*.py")}
    packages = {".".join(["crispseg", *directory.relative_to(REPOSITORY_ROOT).parts]) for directory in directories}
    assert packages - set(PYPROJECT["tool"]["setuptools"]["packages"]) == set()
