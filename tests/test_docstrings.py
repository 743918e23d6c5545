"""`help()` answers for the runtime and the kernel library, and its examples run."""

import doctest
import inspect
import re

import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_runtime import TreeModel


def public():
    for package in (dk.nn, dk.ops, dk.reference):
        for name in package.__all__:
            yield f"{package.__name__.rpartition('.')[2]}.{name}", getattr(package, name)
    yield "Forest", dk.Forest
    yield "TreeModel", TreeModel
    yield "TreeDrivenEncoder", dk.TreeDrivenEncoder
    for name in ("from_model", "from_file"):
        yield f"TreeDrivenEncoder.{name}", getattr(dk.TreeDrivenEncoder, name)
    for kind in (TreeModel, dk.Forest, *(getattr(dk.nn, name) for name in dk.nn.__all__)):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            ours = (getattr(method, "__module__", None) or "").startswith("deeptlf_")
            if ours and not re.match("_|forward|extra_repr|reset_parameters", name):
                yield f"{kind.__name__}.{name}", method


PUBLIC = dict(public())


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_names_each_parameter_and_its_example_runs(name, tmp_path, monkeypatch):
    thing = PUBLIC[name]
    text = inspect.getdoc(thing)
    if not name.startswith("reference") and thing not in (dk.Forest, dk.NeuroTreeFunction):
        described = re.findall(r"\w+", text.partition("Parameters\n")[2].partition("Examples")[0])
        assert set(inspect.signature(thing).parameters) - {"self"} <= set(described)

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, tried = doctest.DocTestRunner(verbose=False).run(example)
    assert tried and not failed
