"""Pickles name modules, so those that a release pickled from must go on resolving."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# For each module that is gone, where its pickled classes are now.
_MOVED = {
    "estimators.base": {"Fitted": "storage.released.Fitted1"},
    "estimators.ensembles": {"SourceReader": "tables.readers.SourceReader"},
    "estimators.table": {"Column": "tables.schema.Column", "Schema": "tables.schema.Schema"},
    "estimators.targets": {"Target": "fitting.target.Target"},
    "nn.columns": {"Normalizer": "networks.columns.Normalizer"},
    "nn.features": {
        "Features": "networks.features.Features",
        "LabelMeans": "networks.features.LabelMeans",
    },
    "nn.networks": {
        "Committee": "networks.committee.Committee",
        "DeepTLFNetwork": "networks.deeptlf.DeepTLFNetwork",
        "NeuroTreeNetwork": "networks.neurotree.NeuroTreeNetwork",
        "ScaledNeuroTree": "networks.neurotree.ScaledNeuroTree",
        "SoftBooster": "networks.booster.SoftBooster",
    },
}


def _find(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    module, _, attribute = homes[name].rpartition(".")
    return getattr(import_module(f"{__package__}.{module}"), attribute)


def register() -> None:
    """Stand in for the old modules. Nothing is imported until a pickle asks for a class."""
    for old, homes in _MOVED.items():
        module = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = partial(_find, homes)
        sys.modules[module.__name__] = module
