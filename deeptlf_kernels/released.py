"""Pickles name modules, so those that a release pickled from must go on resolving."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from deeptlf_runtime.ensemble import Ensemble

from .forest import _unpickle, trees_of

_OLD = "estimators.storage.released"
# For each module that is gone, where each of its pickled classes is now, or where all are.
_MOVED: dict[str, dict[str, str] | str] = {
    "forest.derived": {"Derived": "deeptlf_runtime.derived.Derived"},
    "forest.ensemble": {
        "Ensemble": "released.OldEnsemble",
        "InputRules": "deeptlf_runtime.released.PickledRules",
        "Margin": "deeptlf_runtime.ensemble.Margin",
    },
    "forest.forest": {"Forest": "forest.Forest", "_unpickle": "forest._unpickle"},
    "forest.importers": {"ModelFile": "deeptlf_runtime.importers.ModelFile"},
    "forest.links": {"Link": "deeptlf_runtime.links.Link"},
    # The estimators of 8702b4f.
    "estimators.base": {"Fitted": f"{_OLD}.OldestFitted"},
    "estimators.ensembles": {"SourceReader": "estimators.tables.readers.SourceReader"},
    "estimators.table": {
        "Column": f"{_OLD}.OldColumn",
        "Schema": "estimators.tables.schema.Schema",
    },
    "estimators.targets": {"Target": "estimators.training.target.Target"},
    "nn.columns": "estimators.networks.columns",
    "nn.features": "estimators.networks.features",
    "nn.networks": {
        "Committee": "estimators.networks.committee.Committee",
        "DeepTLFNetwork": "estimators.networks.deeptlf.DeepTLFNetwork",
        "NeuroTreeNetwork": "estimators.networks.neurotree.NeuroTreeNetwork",
        "ScaledNeuroTree": "estimators.networks.neurotree.ScaledNeuroTree",
        "SoftBooster": "estimators.networks.booster.SoftBooster",
    },
    # Those of 1d7e983.
    "fitting.fitted": {"Fitted": f"{_OLD}.OldFitted"},
    "fitting.target": "estimators.training.target",
    "inference.predictor": {"Predictor": f"{_OLD}.OldPredictor"},
    "tables.column": {"Column": f"{_OLD}.OldColumn"},
    "tables.readers": "estimators.tables.readers",
    "tables.schema": "estimators.tables.schema",
    "training.losses": {"Loss": f"{_OLD}.OldLoss"},
    "training.own_loss": "estimators.training.losses",
    "networks.booster": "estimators.networks.booster",
    "networks.columns": "estimators.networks.columns",
    "networks.committee": "estimators.networks.committee",
    "networks.deeptlf": "estimators.networks.deeptlf",
    "networks.features": "estimators.networks.features",
    "networks.monotone": "estimators.networks.monotone",
    "networks.neurotree": "estimators.networks.neurotree",
    "networks.weights": "estimators.networks.weights",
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


def _find(homes: dict[str, str] | str, name: str) -> Any:
    if isinstance(homes, str):
        homes = {name: f"{homes}.{name}"} if name[0].isupper() else {}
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
