"""scikit-learn's face: parameters, docstrings, and calls into the other packages."""
