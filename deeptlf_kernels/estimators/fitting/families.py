"""The kinds of member: what each starts from on a fold, and how it is then trained."""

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
from .constraints import blinded
from .folds import Fold, Growth, seed
from .hybrid_booster import Stopped, fit_booster

# Columns with learned curves: beside a forest's bits, and without them.
_CURVED_WITH_BITS, _CURVED = 8, 12


@dataclass(frozen=True, eq=False)
class DeepTLF:
    """Without a `growth`, it reads the fold's bits. An "mlp" learns only which columns matter."""

    architecture: DeepTLFArchitecture
    recipe: Recipe
    growth: Growth | None

    def start(self, fold: Fold, rng: np.random.Generator) -> DeepTLFNetwork:
        design, is_mlp = fold.design, self.architecture.family == "mlp"
        if self.growth:
            bits, importance = fold.grow(self.growth)
            features = _features(fold, _CURVED if is_mlp else _CURVED_WITH_BITS, importance)
        else:
            bits, features = fold.bits, FeatureSettings(design.normalizer, fold.label_means())
        bits = Bits.none() if is_mlp else blinded(bits, design.signs)
        settings = DeepTLFSettings(self.architecture, design.network_outputs, features, bits)
        return DeepTLFNetwork(settings, Drawn(seed(rng)))


@dataclass(frozen=True, eq=False)
class NeuroTree:
    """Any `growth` only tells it which columns matter."""

    architecture: NeuroTreeArchitecture
    recipe: Recipe
    growth: Growth | None = None

    def start(self, fold: Fold, rng: np.random.Generator) -> NeuroTreeNetwork:
        # A root, since its gates already make the columns compete.
        importance = fold.grow(self.growth)[1].sqrt() if self.growth else None
        features = _features(fold, _CURVED, importance)
        settings = NeuroTreeSettings(self.architecture, fold.design.network_outputs, features)
        return NeuroTreeNetwork(settings, Drawn(seed(rng)))


@dataclass(frozen=True, eq=False)
class Booster:
    """It is whole from the start, and so has no recipe. `max_epochs` bounds its rounds."""

    max_epochs: int
    sharp: bool = False
    stopped: Stopped | None = None
    architecture: BoosterArchitecture = field(default_factory=BoosterArchitecture)
    recipe: None = None

    def start(self, fold: Fold, rng: np.random.Generator) -> HardBooster:
        return fit_booster(fold, self.sharp, self.max_epochs, seed(rng, 31), self.stopped)


Family = Booster | DeepTLF | NeuroTree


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
        DeepTLF(mlp, scaled(rate=5, decay=3), Growth()),
        NeuroTree(neurotree, scaled(rate=6, decay=1.5), Growth()),
    ]


def _features(fold: Fold, most_curved: int, importance: Tensor | None) -> FeatureSettings:
    normalizer = fold.design.normalizer
    curved = priors.curved(normalizer, most_curved, importance)
    return FeatureSettings(normalizer, fold.label_means(), importance, curved)
