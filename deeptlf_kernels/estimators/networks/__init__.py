"""The networks inside the estimators.

Each takes `(x, dense, codes)`: the table's tensor, and what a `Normalizer` makes of it. A fit adds
a `generator` for dropout, and `fused=True` for the kernels of fused.py. Each is built from one
settings object, which holds its architecture and the tensors that are settled before training. Its
weights are `Drawn` for a fit, or `Stored` in a file.
"""
