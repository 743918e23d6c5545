"""Print requirements from pyproject.toml, one a line, for the Makefile to install.

python -m tools.requirements EXTRA   # what the extra adds, so that pip need not build again
python -m tools.requirements lowest  # the lowest release of each package that users install
"""

import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# Extras that the package itself never imports.
FOR_DEVELOPERS = ("demo", "test", "dev", "rivals")


def of_extra(extra: str) -> list[str]:
    lines = []
    for line in EXTRAS[extra]:
        name, _, others = line.partition("[")
        if name == PROJECT["name"]:
            lines += [own for other in others.rstrip("]").split(",") for own in of_extra(other)]
        else:
            lines.append(line)
    return lines


def lowest() -> list[str]:
    optional = [line for name in EXTRAS if name not in FOR_DEVELOPERS for line in EXTRAS[name]]
    lines = [*PROJECT["dependencies"], *optional]
    if unbounded := [line for line in lines if ">=" not in line]:
        raise ValueError(f"pyproject.toml gives no lowest version of {unbounded}")
    return [line.replace(">=", "==") for line in lines]


if __name__ == "__main__":
    print(*(lowest() if sys.argv[1] == "lowest" else of_extra(sys.argv[1])), sep="\n")
