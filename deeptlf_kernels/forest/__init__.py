"""Tree ensembles as flat arrays."""

from .forest import Forest

__all__ = ["Forest"]
