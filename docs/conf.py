"""Sphinx's settings. `make docs` builds the manual and the API reference into build/manual."""

from typing import Any

from deeptlf_runtime import __version__

project = "deeptlf-kernels"
version = release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "alabaster"
html_theme_options = {"page_width": "1200px"}

# The source is the whole repository, so that links to the README and the changelog are checked too.
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
nitpick_ignore_regex = [("myst", r"(\.\./)?(benchmarks|examples|tests)[\w/]*")]  # folders

default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True, "inherited-members": "object"}
napoleon_use_ivar = True
suppress_warnings = ["ref.python"]  # a shape such as [n_trees] names no attribute


def not_ours(app: Any, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Leave out what a class inherits from PyTorch or scikit-learn."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return None if module.startswith("deeptlf_") else True


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", not_ours)
