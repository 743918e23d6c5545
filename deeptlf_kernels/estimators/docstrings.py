"""Each parameter is described once, below its field, where an editor finds it.

This gathers those descriptions into each public class's docstring, for `help`.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import textwrap
from typing import Any, TypeVar

T = TypeVar("T", bound=type[Any])
_EXAMPLES = "Examples\n--------"


def documented(kind: T) -> T:
    """Insert the parameters before the examples, and the `Attributes` of the base classes."""
    described: dict[str, str] = {}
    attributes = []
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__[1:])):
        described |= _field_docstrings(base)
        attributes.append((inspect.getdoc(base) or "").partition("Attributes\n----------\n")[2])
    parameters = [
        f"{field.name} : {field.type}, default {field.default!r}\n"
        + textwrap.indent(described.get(field.name, ""), "    ")
        for field in sorted(dataclasses.fields(kind), key=lambda field: bool(field.kw_only))
    ]
    sections = ["Parameters\n----------", *parameters, "\nAttributes\n----------", *attributes]
    text = "\n".join(filter(None, sections))
    kind.__doc__ = (inspect.getdoc(kind) or "").replace(_EXAMPLES, f"{text}\n\n{_EXAMPLES}")
    return kind


@functools.cache
def _field_docstrings(kind: Any) -> dict[str, str]:
    try:
        (definition,) = ast.parse(inspect.getsource(kind)).body
    except OSError:  # an application may be shipped without its sources
        return {}
    found = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found
