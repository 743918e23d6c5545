"""Sphinx's settings. `make docs` builds the manual and the API reference into build/docs."""

from deeptlf_runtime import __version__

project = "deeptlf-kernels"
version = release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "alabaster"
html_theme_options = {"page_width": "1200px"}
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
# Methods come from our own base classes too, but not from PyTorch's or scikit-learn's.
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,BaseEstimator,_MetadataRequester,Function,tuple",
}
napoleon_use_ivar = True
