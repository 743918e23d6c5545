"""The networks inside the estimators.

Each takes `(x, dense, codes)`: the table's tensor, and what a `Normalizer` makes of it. Each is
built from one settings object, which holds its architecture and the tensors that are settled before
training. Its weights are `Drawn` for a fit, or `Stored` in a file.
"""
