"""What can be checked of the container and cluster files without an engine or a cluster."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
LINTERS = [
    ["hadolint", "Dockerfile"],
    ["shellcheck", *sorted(path.name for path in DOCKER.iterdir() if path.suffix in (".sh", ".sbatch"))],
    ["kubernetes-validate", "--strict", "job.yaml"],
    ["docker-compose", "--file", "compose.yaml", "config", "--quiet"],
]


@pytest.mark.parametrize("command", LINTERS, ids=lambda command: command[0])
def test_linter_passes(command):
    name, *arguments = command
    if not (program := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)):
        pytest.skip(f"{name} is not installed")
    env = os.environ | {"RUN_AS": "1000:1000"}
    done = subprocess.run([program, *arguments], cwd=DOCKER, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("flavour", "extras"), [("cpu", []), ("cuda", ["dali", "ffcv"])])
def test_pins_cover_the_dependencies(flavour, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + [
        line for extra in extras for line in project["optional-dependencies"][extra]
    ]
    text = (DOCKER / f"requirements-{flavour}.txt").read_text()
    pins = dict(line.split("==") for line in text.splitlines() if not line.startswith("#"))
    for need in map(Requirement, wanted):
        version = pins.get(canonicalize_name(need.name))
        assert version and version in need.specifier, f"The image lacks {need}. Run docker/pin.sh."
