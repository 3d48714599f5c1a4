"""What users install must run outside the checkout.

Each install goes into a new environment that borrows this one's dependencies, so nothing is
downloaded. That would hide an undeclared dependency, for which there is a test of its own.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_and_ask(requirement, folder):
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    # Python does not read the .pth files of a folder added this way, so an editable install of
    # finback stays out of sight.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, finback = prefix / "bin/python", prefix / "bin/finback"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)

    location = run(python, "-c", "import finback; print(finback.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(packages)
    assert (packages / "finback/py.typed").exists()
    question = ("-p", "What is the capital of France?", "--temp", "0", "--no-think")
    return run(finback, "run", "demo", "--devices", "cpu", *question, cwd=folder).strip()


def test_a_built_wheel_runs_the_demo(tmp_path):
    source = tmp_path / "source"  # setuptools would leave its build folder in the checkout
    debris = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=debris)
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, cwd=tmp_path)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("finback-*.whl")
    assert install_and_ask(wheel, tmp_path) == "The capital of France is Paris."


@pytest.mark.long
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    assert install_and_ask(f"git+{ROOT.as_uri()}", tmp_path) == "The capital of France is Paris."


def test_the_dependencies_are_exactly_what_the_source_imports():
    modules = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, "finback", "triton"}  # Triton comes with torch
    owners = metadata.packages_distributions()
    imported = {owners[module][0].lower().replace("_", "-") for module in modules}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert imported == {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
