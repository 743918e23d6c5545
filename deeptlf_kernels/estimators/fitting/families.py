"""The kinds of member: what each starts from on a fold, and how it is then trained."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..networks.booster import BoosterArchitecture, HardBooster
from ..networks.deeptlf import Bits, DeepTLFArchitecture, DeepTLFNetwork, DeepTLFSettings
from ..networks.features import FeatureSettings
from ..networks.neurotree import NeuroTreeArchitecture, NeuroTreeNetwork, NeuroTreeSettings
from ..networks.weights import Drawn
from ..training.loop import Recipe
from . import priors
from .booster import grow_forest
from .constraints import blinded
from .folds import Fold
from .hybrid_booster import fit_booster
from .label_means import label_means

# Columns with learned curves: beside a forest's bits, and without them.
_CURVED_WITH_BITS, _CURVED = 8, 12


@dataclass(frozen=True)
class Growth:
    """A forest for each fold. One that had seen the validation rows would stop training late."""

    n_trees: int = 200
    depth: int = 5
    unique: bool = True
    normalize: bool = True

    def __call__(self, fold: Fold) -> tuple[Bits, Tensor]:
        """Its bits, and each column's importance."""
        rows, n_labels = fold.training_sample(), fold.design.reader.n_labels
        seed = int(fold.rng.integers(2**31))
        grown = grow_forest(rows, n_labels, fold.table.objective, self.n_trees, self.depth, seed)
        bits = priors.bits(grown, rows.inputs[0], self.unique, self.normalize)
        return bits, priors.importance(grown, n_labels)


@dataclass(frozen=True)
class DeepTLF:
    """`trees` are grown on each fold, or else are the bits that all folds share."""

    architecture: DeepTLFArchitecture
    recipe: Recipe
    trees: Growth | Bits

    def start(self, fold: Fold, rng: np.random.Generator) -> DeepTLFNetwork:
        if isinstance(self.trees, Bits):
            bits = self.trees
            features = FeatureSettings(fold.design.normalizer, fold.shared(label_means))
        else:
            bits, importance = fold.shared(self.trees)
            features = _features(fold, _CURVED_WITH_BITS, importance)
        bits = blinded(bits, fold.design.signs)
        settings = DeepTLFSettings(self.architecture, fold.design.network_outputs, features, bits)
        return DeepTLFNetwork(settings, _drawn(rng))


@dataclass(frozen=True)
class MLP:
    """It reads no bits: `trees` only tell it which columns matter."""

    architecture: DeepTLFArchitecture
    recipe: Recipe
    trees: Growth

    def start(self, fold: Fold, rng: np.random.Generator) -> DeepTLFNetwork:
        _, importance = fold.shared(self.trees)
        features, n_outputs = _features(fold, _CURVED, importance), fold.design.network_outputs
        settings = DeepTLFSettings(self.architecture, n_outputs, features, Bits.none())
        return DeepTLFNetwork(settings, _drawn(rng))


@dataclass(frozen=True)
class NeuroTree:
    """Any `trees` only tell it which columns matter."""

    architecture: NeuroTreeArchitecture
    recipe: Recipe
    trees: Growth | None = None

    def start(self, fold: Fold, rng: np.random.Generator) -> NeuroTreeNetwork:
        # A root, since its gates already make the columns compete.
        importance = None if self.trees is None else fold.shared(self.trees)[1].sqrt()
        features = _features(fold, _CURVED, importance)
        settings = NeuroTreeSettings(self.architecture, fold.design.network_outputs, features)
        return NeuroTreeNetwork(settings, _drawn(rng))


@dataclass(frozen=True)
class Booster:
    """It is whole from the start, and so has no recipe. `max_epochs` bounds its rounds."""

    max_epochs: int
    sharp: bool = False
    architecture: BoosterArchitecture = field(default_factory=BoosterArchitecture)
    recipe: None = None

    def start(self, fold: Fold, rng: np.random.Generator) -> HardBooster:
        seed = int(rng.integers(2**31))
        return fit_booster(fold, fold.shared(label_means), self.sharp, self.max_epochs, seed)


Family = Booster | DeepTLF | MLP | NeuroTree


def hybrid_families(recipe: Recipe, embedding_size: int, width: int) -> list[Family]:
    """From cheap to dear. `recipe` is that of the DeepTLF members, and `width` that of a margin."""

    def scaled(rate: float, decay: float) -> Recipe:
        return recipe._replace(
            learning_rate=rate * recipe.learning_rate, weight_decay=decay * recipe.weight_decay
        )

    deeptlf = DeepTLFArchitecture([128, 128], "relu", 0.1, embedding_size)
    mlp = DeepTLFArchitecture([128, 128, 128], "swish", 0.1, embedding_size, family="mlp")
    neurotree = NeuroTreeArchitecture(
        n_trees=64,
        depth=4,
        oblivious=False,
        n_layers=1,
        hidden_size=1,
        gate_activation="tanh",
        embedding_size=embedding_size,
    )
    return [
        Booster(recipe.max_epochs),
        # A tree for each output makes a second booster too dear.
        *([Booster(recipe.max_epochs, sharp=True)] if width == 1 else []),
        DeepTLF(deeptlf, recipe, Growth()),
        MLP(mlp, scaled(rate=5, decay=3), Growth()),
        NeuroTree(neurotree, scaled(rate=6, decay=1.5), Growth()),
    ]


def _features(fold: Fold, most_curved: int, importance: Tensor | None) -> FeatureSettings:
    normalizer = fold.design.normalizer
    curved = priors.curved(normalizer, most_curved, importance)
    return FeatureSettings(normalizer, fold.shared(label_means), importance, curved)


def _drawn(rng: np.random.Generator) -> Drawn:
    return Drawn(int(rng.integers(2**63)))
