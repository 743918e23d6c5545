"""Print the lowest release of each package that users install, for `make lowest-check`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# Extras that the package itself never imports.
FOR_DEVELOPERS = ("dev", "rivals")
# These have checks of their own: `make triton-check`, and tools/packaging/check.sh.
CHECKED_APART = ("torch", "triton")


def requirements() -> list[Requirement]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [line for name in extras if name not in FOR_DEVELOPERS for line in extras[name]]
    return [Requirement(line) for line in (*project["dependencies"], *optional)]


def lowest(requirement: Requirement) -> str:
    floors = [rule.version for rule in requirement.specifier if rule.operator == ">="]
    if not floors:
        raise ValueError(f"pyproject.toml gives no lowest version of {requirement.name}")
    return f"{requirement.name}=={floors[0]}"


if __name__ == "__main__":
    print(*sorted({lowest(r) for r in requirements() if r.name not in CHECKED_APART}))
