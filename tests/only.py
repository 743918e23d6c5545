"""A Python that can import only what some requirements would install.

It stands in for a new environment, which would take minutes to fill. `call` starts this file.
"""

import functools
import os
import pickle
import re
import subprocess
import sys
import tomllib
from importlib import import_module, machinery, metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
# What pip is given in a clone, and the packages that it installs from there.
OURS = {".": ("deeptlf_kernels", "deeptlf_runtime"), "./runtime": ("deeptlf_runtime",)}
owners_of_modules = functools.cache(metadata.packages_distributions)


def names(requirements):
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", line)[0]).lower() for line in requirements}


def declared(requirements):
    """With each path in the clone, such as ".[explain]", replaced by what it requires."""
    for line in requirements:
        path, _, extras = line.rstrip("]").partition("[")
        if path in OURS:
            project = tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"]
            yield from project["dependencies"]
            for extra in filter(None, extras.split(",")):
                yield from project["optional-dependencies"][extra]
        else:
            yield line


def closure(requirements):
    """The names of all that pip would install."""
    from packaging.requirements import Requirement  # late, since `serve` may have to hide it

    waiting, seen = [(Requirement(line), "") for line in declared(requirements)], set()
    while waiting:
        wanted, asked_by = waiting.pop()
        if wanted.marker and not wanted.marker.evaluate({"extra": asked_by}):
            continue
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in seen:
                seen.add((wanted.name, extra))
                lines = metadata.requires(wanted.name) or ()
                waiting += [(Requirement(line), extra) for line in lines]
    return names(name for name, _ in seen)


def hidden(requirements):
    """The top-level modules that are installed here, and would not be there."""
    allowed = closure(requirements)
    others = {name for name, owners in owners_of_modules().items() if not allowed & names(owners)}
    ours = {name for line in requirements for name in OURS.get(line.partition("[")[0], ())}
    return (others | set(OURS["."])) - ours - {"tests", "examples"}


def call(requirements, function, /, *args, cwd=None, **kwargs):
    """The result of `function`, such as "examples.claims:main", given only the requirements."""
    request = pickle.dumps((hidden(requirements), function)) + pickle.dumps((args, kwargs))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, "-m", "tests.only"],
        input=request,
        capture_output=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
    )
    assert run.returncode == 0, f"with only {requirements}:\n{run.stderr.decode()[-4000:]}"
    return pickle.loads(run.stdout)


class Hiding:
    """Finds what another finder does, less some modules, which then look uninstalled."""

    def __init__(self, finder, absent):
        self.finder, self.absent = finder, absent

    def find_spec(self, name, *args, **kwargs):
        return None if name in self.absent else self.finder.find_spec(name, *args, **kwargs)

    def __getattr__(self, name):
        return getattr(self.finder, name)


def run_code(code):
    exec(code, {"__name__": "__main__"})


def serve():
    absent, function = pickle.load(sys.stdin.buffer)
    standard = (machinery.BuiltinImporter, machinery.FrozenImporter)
    sys.meta_path[:] = [f if f in standard else Hiding(f, absent) for f in sys.meta_path]
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        module, name = function.split(":")
        args, kwargs = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(import_module(module), name)(*args, **kwargs), answer)


if __name__ == "__main__":
    serve()
