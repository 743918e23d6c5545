"""The losses, a class each. One that is marked `@named` can be asked for, saved and loaded."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logit, logsumexp
from sklearn.metrics import d2_pinball_score
from torch import Tensor
from torch.nn import functional as F

from .. import arguments
from ..tables.targets import class_codes, read_classes, read_multilabel
from .loss import REACH, Loss, inverse
from .margins import Margins

T = TypeVar("T", bound=type[Loss])
LOSSES: dict[str, type[Loss]] = {}

# Keeps the Gaussian likelihood bounded on a target that the network can fit exactly.
_LEAST_STD = 1e-3
# How far a class's predicted total may stay from the observed one, as a share of it.
_TOLERANCE, _MAX_PASSES = 1e-3, 200
# The rows, and the constants, among which the start of a user's loss is chosen.
_START_ROWS, _START_LEVELS = 20_000, np.linspace(0.01, 0.99, 33)


def named(kind: T) -> T:
    LOSSES[kind.name] = kind
    return kind


def from_json(data: Mapping[str, Any]) -> Loss:
    return LOSSES[arguments.choice("its loss", data["name"], LOSSES)].from_json(data)


def from_parameters(parameters: Mapping[str, Any]) -> Loss:
    """The loss that a regressor's parameters describe."""
    given = parameters["loss"]
    if isinstance(given, type):
        raise ValueError(f"loss must be a function, got the class {given.__name__} itself")
    if callable(given):
        return OwnLoss(given)
    names = [name for name, kind in LOSSES.items() if not kind.classifies and kind is not OwnLoss]
    name = arguments.choice("loss, if not a function,", given, names)
    return LOSSES[name].from_parameters(parameters)


@named
class SquaredError(Loss):
    name, xgboost, balanced_on = "squared_error", "reg:squarederror", "training"

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(margin, y, reduction="none")

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return values * scale**2


@named
class AbsoluteError(Loss):
    name, robust = "absolute_error", True

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        return F.l1_loss(margin, y, reduction="none")

    def newton(self, margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Reweighted least squares, whose fixed point is the median."""
        curvature = 1 / (margin - y).abs().clamp(min=REACH)
        return curvature * (margin - y), curvature


@named
@dataclass(frozen=True)
class Quantile(Loss):
    name, robust, several_targets, balanced_on = "quantile", True, False, "validation"

    quantiles: tuple[float, ...] = ()
    keeps_axis: bool = True  # False where one level was given as a number

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        given = parameters["quantiles"]
        levels = np.array(given, dtype=object, ndmin=1).tolist()
        numbers = bool(levels) and all(isinstance(level, Real) for level in levels)
        if not (numbers and all(a < b for a, b in itertools.pairwise([0, *levels, 1]))):
            raise ValueError(
                f"quantiles must be a number between 0 and 1, or several that rise, got {given!r}"
            )
        return cls(tuple(map(float, levels)), np.ndim(given) > 0)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "quantiles": list(self.quantiles)}

    def read(self, name: str, values: Any, classes: np.ndarray) -> np.ndarray:
        y = super().read(name, values, classes)
        if y.size > len(y):
            raise ValueError(f"loss='quantile' takes one target, but {name} has {y.shape[1]}")
        return y.reshape(-1, 1).repeat(len(self.quantiles), axis=1)

    def row_shape(self, of_y: tuple[int, ...]) -> tuple[int, ...]:
        return of_y if self.keeps_axis else ()

    def width(self, classes: np.ndarray, row_shape: tuple[int, ...]) -> int:
        if math.prod(row_shape) != len(self.quantiles):
            raise ValueError("its quantiles do not match its outputs")
        return len(self.quantiles)

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        _, _, scale = super().fit(y, share, offset, shape)
        return self, _weighted_quantiles(y - offset, share, self.quantiles), scale

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        error = y - margin
        return error * _levels(self.quantiles, error.dtype, error.device) - error.clamp(max=0)

    def newton(self, margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        level = margin.new_tensor(self.quantiles)
        side = 2 * torch.where(y > margin, level, 1 - level)
        slope, curvature = AbsoluteError().newton(margin, y)
        return side * slope, side * curvature

    def balance(self, margins: Margins) -> np.ndarray:
        """A network fits its training rows more closely than new ones, so its intervals are too
        narrow. This makes each quantile cover its share of the validation rows."""
        margin, y, weight = (torch.cat(part).numpy() for part in zip(*margins, strict=True))
        return _weighted_quantiles(y - margin, weight[:, 0], self.quantiles)

    def prediction(self, margin: Any) -> Any:
        # Sorting never raises the pinball loss, and keeps any monotonic constraint.
        return inverse("sorted", margin) if len(self.quantiles) > 1 else margin

    def score(self, y: Any, prediction: np.ndarray, weight: Any) -> float:
        pairs = zip(prediction.reshape(-1, len(self.quantiles)).T, self.quantiles, strict=True)
        each = [d2_pinball_score(y, p, sample_weight=weight, alpha=q) for p, q in pairs]
        return float(np.mean(each))


@named
class Gaussian(Loss):
    """The outputs are the means, and then about the logs of the standard deviations."""

    name, starts_at_zero, balanced_on = "gaussian", False, "training"

    def n_outputs(self, width: int) -> int:
        return 2 * width

    def __call__(self, output: Tensor, y: Tensor, offset: Tensor) -> Tensor:
        std = self.std(output)
        residual = (output[:, : y.shape[1]] + offset - y) / std
        return 0.5 * residual.square() + std.log() + 0.5 * math.log(2 * math.pi)

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return values + np.log(scale)

    @property
    def boosted(self) -> Loss:
        return SquaredError()

    def constant_outputs(self, error: Tensor, weight: Tensor) -> Tensor:
        return ((weight * error.square()).sum(0) / weight.sum()).clamp(min=1e-6).log() / 2

    def std(self, output: Any) -> Any:
        return inverse("log", output[:, output.shape[1] // 2 :]) + _LEAST_STD


@named
@dataclass(frozen=True)
class Tweedie(Loss):
    """The deviance where the variance is the mean to this `power`."""

    name, link, balanced_on = "tweedie", "log", "training"

    power: float = 1.5

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        if cls is not Tweedie:
            return cls()
        return cls(arguments.real("tweedie_power", parameters["tweedie_power"], 1))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(float(data["power"]))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "power": self.power}

    def read(self, name: str, values: Any, classes: np.ndarray) -> np.ndarray:
        y = super().read(name, values, classes)
        if not self.in_range(y).all():
            need = "positive" if self.power >= 2 else "non-negative"
            raise ValueError(
                f"loss={self.name!r} needs a {need} {name}, but its least is {y.min():g}"
            )
        return y

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        if not (mean := share @ y).all():
            raise ValueError(f"loss={self.name!r} needs a y that is not all zero")
        return self, np.log(mean) - logsumexp(offset, 0, share[:, None]), mean

    def in_range(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y) & (y > 0 if self.power >= 2 else y >= 0)

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        if self.power == 1:
            return 2 * (torch.xlogy(y, y) - y * margin - y + margin.exp())
        if self.power == 2:
            return 2 * (margin - y.log() + y * (-margin).exp() - 1)
        a, b = 1 - self.power, 2 - self.power
        return 2 * (y**b / (a * b) - y * (a * margin).exp() / a + (b * margin).exp() / b)

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return values * scale ** (2 - self.power)

    def newton(self, margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """XGBoost's own deviances do not take several targets."""
        mean = margin.exp()
        factor = mean ** (1 - self.power)
        return factor * (mean - y), factor * mean

    def balance(self, margins: Margins) -> np.ndarray:
        observed, predicted = margins.means(lambda margin, y: (y, margin.exp()))
        return np.log(observed / predicted)


@named
@dataclass(frozen=True)
class Poisson(Tweedie):
    name = "poisson"
    power: float = 1.0


@named
@dataclass(frozen=True)
class Gamma(Tweedie):
    name = "gamma"
    power: float = 2.0


@named
@dataclass(frozen=True, eq=False)
class OwnLoss(Loss):
    """A user's `function(margin * scale, y) / unit`, where y is as the user gave it."""

    name, starts_at_zero, robust = "own", False, True

    # Only a fit needs it, so a loaded model has none.
    function: Callable[[Tensor, Tensor], Tensor] | None = None
    shape: tuple[int, ...] = ()  # of one row of y
    scale: tuple[float, ...] = (1.0,)
    unit: float = 1.0

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(unit=arguments.real("its loss's unit", data.get("unit", 0), 0))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "unit": self.unit}

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        """The `unit` gives it slopes of about 1."""
        _, _, scale = super().fit(y, share, offset, shape)
        own = replace(self, shape=shape, scale=tuple(scale.tolist()))
        rest, stride = y - offset, -(-len(y) // _START_ROWS)
        centers = np.vstack([share @ rest, np.quantile(rest[::stride], _START_LEVELS, axis=0)])
        target, weight = torch.tensor(y[::stride]), torch.tensor(share[::stride])
        margins = [torch.tensor((center + offset[::stride]) / scale) for center in centers]
        totals = [float(weight @ own.value(m, target).detach().double().mean(1)) for m in margins]
        best = int(np.where(np.isfinite(totals), totals, np.inf).argmin())
        slopes = own.slope(margins[best], target)
        if not (np.isfinite(totals[best]) and slopes.isfinite().all()):
            raise ValueError("loss, or its gradient, is not finite for any constant prediction")
        unit = float(weight @ slopes.abs().mean(1) / weight.sum())
        return replace(own, unit=unit or 1.0), centers[best], scale

    def resumed(self, fitted: Any, y: np.ndarray) -> Self:
        """As a `fitted` model had it. An earlier release recorded no unit, so `y` gives one."""
        target = fitted.target
        own = replace(self, shape=fitted.row_shape, scale=tuple(target.scale.tolist()))
        rows, start = torch.tensor(y).view(len(y), -1), torch.tensor(target.center / target.scale)
        slopes = (own.slope((start + k).expand_as(rows), rows).abs().mean() for k in (-1, 1))
        return replace(own, unit=target.loss.unit or float(sum(slopes)) / 2 or 1.0)

    def start(self, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return center / scale

    def scaled(
        self, y: np.ndarray, offset: np.ndarray, center: np.ndarray, scale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y, np.broadcast_to(offset, y.shape) / scale

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        assert self.function
        shape = (len(y), *self.shape)
        prediction = (margin * margin.new_tensor(self.scale)).view(shape)
        try:
            values = self.function(prediction, y.reshape(shape))
        except (TypeError, RuntimeError) as error:
            error.add_note("loss(prediction, y) gets two tensors, and must use torch operations.")
            raise
        if not isinstance(values, Tensor) or values.shape not in (shape, shape[:1]):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"loss must return a tensor with a value for each row, [{len(y)}], but returned "
                f"{got}. Give PyTorch's losses reduction='none'."
            )
        return (values[:, None] if values.dim() == 1 else values) / self.unit

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return values * self.unit

    def error(self, margin: Tensor, y: Tensor) -> Tensor:
        return margin - y / margin.new_tensor(self.scale)


@named
class Multilabel(Loss):
    """The log loss of each column of y, which holds 0 and 1."""

    name, link, classifies, xgboost = "multilabel", "logit", True, "binary:logistic"
    balanced_on, balance_passes = "training", 20

    def read(self, name: str, values: Any, classes: np.ndarray) -> np.ndarray:
        return read_multilabel(name, values)

    def width(self, classes: np.ndarray, row_shape: tuple[int, ...]) -> int:
        return len(classes)

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Each row's rarest label."""
        return np.where(y.any(1), (y / np.maximum(y.sum(0), 1)).argmax(1), -1)

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        return self, logit((share @ y).clip(1e-12, 1 - 1e-12)) - share @ offset, np.ones(1)

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(margin, y, reduction="none")

    def balance(self, margins: Margins) -> np.ndarray:
        (observed,) = margins.means(lambda _, y: (y,))
        # A label's total must suit both answers.
        return _search(self, margins, observed, np.minimum(observed, 1 - observed))


class _OneClassARow(Loss):
    def read(self, name: str, values: Any, classes: np.ndarray) -> np.ndarray:
        return class_codes(name, read_classes(name, values), classes)

    def row_shape(self, of_y: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0]


@named
class Binary(_OneClassARow, Multilabel):
    """The second class is the one label."""

    name = "binary"

    def width(self, classes: np.ndarray, row_shape: tuple[int, ...]) -> int:
        return len(classes) - 1

    def prediction(self, margin: Any) -> Any:
        xp: Any = torch if isinstance(margin, Tensor) else np
        return inverse("logit", xp.concatenate([-margin, margin], axis=1))


@named
class Multiclass(_OneClassARow):
    name, link, classifies, xgboost = "multiclass", "softmax", True, "multi:softprob"
    balanced_on, balance_passes = "training", 20

    def width(self, classes: np.ndarray, row_shape: tuple[int, ...]) -> int:
        return len(classes)

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        prior = np.bincount(y[:, 0].astype(int), share, minlength=shape[0])
        return self, np.log(np.maximum(prior, 1e-12)) - share @ offset, np.ones(1)

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(margin, y[:, 0].long(), reduction="none")[:, None]

    def balance(self, margins: Margins) -> np.ndarray:
        (observed,) = margins.means(lambda m, y: ((y == torch.arange(m.shape[1])).double(),))
        return _search(self, margins, observed, observed)


def _search(loss: Loss, margins: Margins, observed: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The shift of least log loss. That is convex, and its slope is each class's excess."""
    free = size > 1e-12  # a class of no weight has no total to reach
    # In these units the loss curves about equally for rare and common classes.
    unit = np.where(free, 1 / np.sqrt(np.maximum(size, 1e-12)), 0)
    tried: list[tuple[float, float, np.ndarray]] = []

    def misfit(step: np.ndarray) -> tuple[float, np.ndarray]:
        def terms(margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            margin = margin + torch.from_numpy(step * unit)
            return loss.value(margin, y).sum(1, keepdim=True), inverse(loss.link, margin)

        value, predicted = margins.means(terms)
        miss = (abs(predicted - observed) * unit**2).max()
        tried.append((value[0], miss, step * unit))
        if miss <= _TOLERANCE:
            raise StopIteration
        if len(tried) >= loss.balance_passes and margins.late():
            raise ValueError("time_limit ran out before the classes were balanced: raise it")
        return value[0], (predicted - observed) * unit

    with contextlib.suppress(StopIteration):
        options = {"ftol": 0, "gtol": 0, "maxfun": _MAX_PASSES}
        minimize(misfit, np.zeros(len(unit)), jac=True, method="L-BFGS-B", options=options)
    return min(tried, key=lambda each: (each[1] > _TOLERANCE, each[0]))[2]


@functools.lru_cache(16)
def _levels(quantiles: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since a copy to a GPU in every step would wait for it."""
    with torch.inference_mode(False):
        return torch.tensor(quantiles, dtype=dtype, device=device)


def _weighted_quantiles(y: np.ndarray, weight: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Of each column of y, at its own level."""
    found = []
    for column, level in zip(y.T, levels, strict=True):
        order = column.argsort()
        passed = weight[order].cumsum()
        found.append(column[order[passed.searchsorted(level * passed[-1])]])
    return np.array(found)
