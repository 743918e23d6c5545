"""Pickles name modules, so those that a release pickled from must go on resolving."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from deeptlf_runtime.ensemble import Ensemble

from .forest import _unpickle, trees_of

# For each module that is gone, where its pickled classes are now.
_MOVED = {
    "forest.derived": {"Derived": "deeptlf_runtime.derived.Derived"},
    "forest.ensemble": {
        "Ensemble": "released.OldEnsemble",
        "InputRules": "deeptlf_runtime.released.PickledRules",
        "Margin": "deeptlf_runtime.ensemble.Margin",
    },
    "forest.forest": {"Forest": "forest.Forest", "_unpickle": "forest._unpickle"},
    "forest.importers": {"ModelFile": "deeptlf_runtime.importers.ModelFile"},
    "forest.links": {"Link": "deeptlf_runtime.links.Link"},
    "estimators.base": {"Fitted": "estimators.storage.released.Fitted1"},
    "estimators.ensembles": {"SourceReader": "estimators.tables.readers.SourceReader"},
    "estimators.table": {
        "Column": "estimators.storage.released.Column1",
        "Schema": "estimators.tables.schema.Schema",
    },
    "estimators.targets": {"Target": "estimators.training.target.Target"},
    "nn.columns": {"Normalizer": "estimators.networks.columns.Normalizer"},
    "nn.features": {
        "Features": "estimators.networks.features.Features",
        "LabelMeans": "estimators.networks.features.LabelMeans",
    },
    "nn.networks": {
        "Committee": "estimators.networks.committee.Committee",
        "DeepTLFNetwork": "estimators.networks.deeptlf.DeepTLFNetwork",
        "NeuroTreeNetwork": "estimators.networks.neurotree.NeuroTreeNetwork",
        "ScaledNeuroTree": "estimators.networks.neurotree.ScaledNeuroTree",
        "SoftBooster": "estimators.networks.booster.SoftBooster",
    },
}


class OldEnsemble:
    """An `Ensemble` that held tensors. It becomes one as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Ensemble(trees_of(state.pop("forest")), **state)))
        self.__class__ = Ensemble  # type: ignore[assignment]


def widen_soft_forest(module: Any, state_dict: Any, prefix: str) -> None:
    """Shape a `SoftForest` for a state in which each leaf has a value for each of many classes."""
    stored = state_dict.get(f"{prefix}initial_leaves")
    full = torch.Size([len(module.initial_leaves), len(module.base)])
    if (
        module.initial_leaves.shape != full
        and f"{prefix}forest.roots" in state_dict
        and f"{prefix}forest.tree_output" not in state_dict
        and getattr(stored, "shape", None) == full
    ):
        module.initial_leaves = module.initial_leaves.new_zeros(full)
        module.leaf_unit = torch.ones_like(module.base)
        # The same Parameter, which an optimizer may already hold.
        module.leaf_shift.data, module.leaf_shift.grad = module.leaf_shift.new_zeros(full), None
        source = module._known_source()
        module.forest.forget_outputs()
        module._standing_for(source)


def _find(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    module, _, attribute = homes[name].rpartition(".")
    return getattr(
        import_module(module if "runtime" in module else f"{__package__}.{module}"), attribute
    )


def register() -> None:
    """Stand in for the old modules. Nothing is imported until a pickle asks for a class."""
    torch.serialization.add_safe_globals([(_unpickle, f"{__package__}.forest.forest._unpickle")])
    for old, homes in _MOVED.items():
        module = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = partial(_find, homes)
        sys.modules[module.__name__] = module
