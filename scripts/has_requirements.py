"""Exits with 0 if this Python has the project's dependencies, and those of the extras named."""

import importlib.metadata
import shutil
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# What we use of these may also come from elsewhere.
PROVIDERS = {"cuda-python": "cuda-bindings"}
PROGRAMS = {"nvidia-cuda-cuobjdump": "cuobjdump", "nvidia-cuda-nvdisasm": "nvdisasm"}


def is_met(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate():
        return True
    if requirement.name in PROGRAMS and shutil.which(PROGRAMS[requirement.name]):
        return True
    try:
        version = importlib.metadata.version(PROVIDERS.get(requirement.name, requirement.name))
    except importlib.metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)


project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
sys.exit(not all(is_met(Requirement(line)) for line in project["dependencies"] + extras))
