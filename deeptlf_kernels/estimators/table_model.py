"""What the six estimators share: their common parameters, and `fit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import Tags

from . import arguments, limits, settings
from .fitted_model import FittedModel
from .fitting.committee import fit_committee
from .fitting.design import TrainingSet, fit_design
from .fitting.families import Family
from .fitting.offsets import OffsetColumns, offset_to_predict, split_offset
from .fitting.options import FitOptions
from .fitting.splitting import read_splitting
from .fitting.task import Task
from .fitting.update import update
from .tables import readers
from .training.clock import Clock
from .training.loop import Recipe
from .training.progress import Progress
from .training.threads import Threads

# `patience="auto"` waits for both. A small table's epoch is too few steps to judge by.
_PATIENCE_STEPS, _PATIENCE_EPOCHS, _LENIENCE = 50, 2, 0.25


@dataclass(kw_only=True, eq=False, repr=False)
class TableModel(FittedModel):
    """A model family supplies `_families`, and a task supplies `_task`.

    Attributes
    ----------
    history_ : list of dict
        For each epoch of each network: `network`, `family`, `fold`, `epoch` and `train_loss`, in
        the units of y. Validation rows add `valid_loss`, and `eval_metric` adds `valid_score`.
    best_score_ : float
        The `eval_metric`, or else the negated loss, of the blended and balanced predictions for
        the validation rows. Greater is better. NaN if there were no such rows.
    oof_prediction_ : array
        For each row of the fit, `predict_proba`, or else `predict`, from the members that did not
        train on it, with the row's offset. NaN where there is none. `save` leaves it out.
    feature_importances_ : array
        For each of X's columns, its share of the rise in the validation loss when one column at a
        time is shuffled. They sum to 1.
    module_ : torch.nn.Module
        The module from `to_tensor(X)`, moved to the model's device, to the margin on the link
        scale, without any offset. Once it has been read, predictions run it as it is, which follows
        any change to it but is slower, until `prepare()` is called.
    n_features_in_, feature_names_in_
        As everywhere in scikit-learn.
    """

    # `max_epochs="auto"` lets a network see about this many rows, which bounds a fit's time.
    _ROW_VISITS = 700_000
    # With metadata routing on, these arrive unasked: no search is right without them.
    __metadata_request__fit: ClassVar = {"offset": True, "groups": True}
    __metadata_request__partial_fit: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}
    __metadata_request__predict: ClassVar = {"offset": True}

    n_networks: int = 5
    """Networks to average, each stopped on other rows. In the Hybrid, folds."""
    max_epochs: int | str = "auto"
    """The most passes over the rows. "auto" is 20 to 100, fewer the more rows there are, and also
    lowers the learning rate to zero over the second half of them."""
    patience: int | str = "auto"
    """Epochs without gain before stopping. "auto" is 50 steps or 2 epochs, whichever is more, and
    then a quarter of the epochs that the best weights took."""
    validation_fraction: float = 0.2
    """The share of the rows that stops each network, stratified by class. With 0, or fewer than
    5 such rows, every epoch runs."""
    cv: Any = None
    """What splits the rows instead: a scikit-learn splitter, a list of (training, validation) row
    numbers, or a number of folds. The networks take the splits in turn, from the last. If none
    trains on some split's validation rows, as in `TimeSeriesSplit`, the splits only choose the
    epochs and the blend, and the model is then trained on every row."""
    eval_metric: str | Callable[..., float] | None = None
    """A scikit-learn scorer or its name, such as "roc_auc". It picks each network's best epoch, and
    the Hybrid's rounds and blend. The loss still trains, and by default it also picks."""
    batch_size: int | str = "auto"
    """Rows a step. "auto" is the power of two nearest to 4 * sqrt(rows), from 32 to 4,096."""
    learning_rate: float = 1e-3
    """The optimizer's `lr`. In the Hybrid, that of the DeepTLF members: the other networks take a
    fixed multiple of it, and of `weight_decay`."""
    weight_decay: float = 0.0
    """Decoupled from the gradient, as in AdamW, whatever the optimizer."""
    weight_averaging: float = 1.0
    """The memory, in epochs, of a moving average of the weights; 0 for none."""
    optimizer: str | Callable[..., torch.optim.Optimizer] = "AdamW"
    """Any optimizer class, or its name in `torch.optim`. LBFGS gets a line search by default."""
    optimizer_params: Mapping[str, Any] | None = None
    """Further arguments for the optimizer."""
    embedding_size: int = 8
    """The width of a category's embedding. A category with no more labels is one-hot."""
    categorical_features: Sequence[str | int] | None = None
    """Names or positions of numeric columns that hold labels. Give a name that is a number as
    text."""
    text_features: Sequence[str | int] | None = None
    """Names or positions of the columns of free text, which are read as words. By default they are
    told from labels by their cells; `[]` says that there are none."""
    monotonic_cst: Mapping[Any, int] | Sequence[int] | None = None
    """`{column: 1 or -1}`, or an entry for each column, with 0 for none. For every input, the
    prediction never falls (1) or never rises (-1) as that column rises. For a classifier, it is
    the probability of the second of two classes, or of each label."""
    offset_column: str | int | Sequence[str | int] | None = None
    """The name or position of a column of X that holds the offset, on the link scale, so that
    scorers, pipelines and searches carry it; or one for each output. It is not learned from."""
    time_limit: float | None = None
    """Seconds for `fit`, which returns the best model that it had time for. A limit too short for
    any model raises ValueError."""
    callback: Callable[[dict[str, Any]], Any] | None = None
    """Called with each new entry of `history_`, one at a time. A true result stops that network,
    and an exception ends the fit."""
    random_state: int | np.random.RandomState | None = None
    """A seed. No global generator is read or changed."""
    device: str | torch.device = "auto"
    """Where to train and predict. "auto" is a GPU of compute capability 7.5 or newer on which a
    trial of the kernels runs, and otherwise the CPU, with one warning if a GPU was passed over."""
    verbose: bool | int = False
    """Show one progress bar for the fit, or in a log file a line for each stage."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        eval_set: Any = None,
        *,
        groups: Any = None,
        eval_sample_weight: Any = None,
        eval_offset: Any = None,
        verbose: bool | int | None = None,
    ) -> Self:
        """Fit to a raw table. After Ctrl-C the model keeps its networks so far, and can predict.

        Parameters
        ----------
        X : array, tensor, list of rows, or pandas, Polars or Arrow table
            Text, categories, dates and gaps need no preparation.
        y : array of shape [rows], or [rows, targets] for a regressor
        sample_weight : array of shape [rows], optional
        offset : array of shape [rows] or [rows, outputs], optional
            Added to the prediction on the link scale, such as the log of an exposure. Predictions
            then need one too, where 0 asks for rates. `offset_column` is often simpler.
        eval_set : (X, y) or [(X, y)], optional
            Rows that stop training, in place of a split of X. Of several, the last is used.
        groups : array of shape [rows], optional
            Rows that belong together, such as a customer's. A splitter in `cv` is given them;
            without one, no group is on both sides of a split, unless it is the only group.
        eval_sample_weight, eval_offset : optional
            Those of the `eval_set`.
        verbose : bool, optional
            Overrides the constructor's for this call.
        """
        eval_pair = _eval_pair(eval_set, offset, eval_offset, eval_sample_weight)
        given = eval_pair, eval_sample_weight, eval_offset, groups, verbose
        return self._fit(X, y, sample_weight, offset, None, *given)

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any,
        classes: Any,
        eval_pair: Sequence[Any] = (),
        eval_sample_weight: Any = None,
        eval_offset: Any = None,
        groups: Any = None,
        verbose: bool | int | None = None,
    ) -> Self:
        clock = settings.clock(self.time_limit)
        if eval_pair and self.cv is not None:
            raise ValueError("cv and eval_set both choose the validation rows: give only one")
        if readers.is_dataset(X):
            raise TypeError("fit takes a table in memory: for Parquet files, use fit_dataset")
        for given in (X, *eval_pair[:1]):
            limits.check_table(given)
        task, columns = self._task(y, sample_weight, classes), None
        if self.offset_column is not None:
            columns = OffsetColumns.of_table(self.offset_column, X)
        features, offset = split_offset(columns, X, offset)
        outcome = task.read(y, sample_weight, offset)
        options = self._options(len(outcome.y), settings.device(self.device), clock, verbose)
        options = options.with_offset(offset, columns)
        families, rng = self._families(options, task), settings.random(self.random_state)
        with options.conditions():
            splitting = read_splitting(self.cv, X, y, groups, outcome.weight, options.n_folds)
            design, x = fit_design(features, task, outcome, options, rng, splitting.blocks)
            held = None
            if eval_pair:
                rows, eval_offset = split_offset(columns, eval_pair[0], eval_offset, "eval_offset")
                known = task.read(eval_pair[1], eval_sample_weight, eval_offset, "eval_")
                tensor = readers.matrix(design.reader, rows, options.owner, known, "eval_set's X")
                held = tensor, known
            data = TrainingSet(design, x, outcome, held, splitting, clock, [X, *eval_pair[:1]])
            fitted, interrupt = fit_committee(data, families, options, rng)
            return self._adopt(fitted, options.device, interrupt)

    def _partial_fit(self, X: Any, y: Any, weight: Any, offset: Any, classes: Any = None) -> Self:
        """Nothing changes until the new model is whole."""
        if readers.is_dataset(X):
            raise TypeError("partial_fit takes a table in memory: read the files one at a time")
        if not hasattr(self, "_fitted"):
            return self._fit(X, y, weight, offset, classes)
        clock, parameters = settings.clock(self.time_limit), vars(self)
        for name in ("loss", "optimizer", "eval_metric", "callback"):
            if isinstance(value := parameters.get(name), str) and "." in value:
                raise ValueError(
                    f"a model file keeps only the name of its {name}, {value!r}: to train further, "
                    f"give it again with set_params({name}=...)"
                )
        if (fitted := self._fitted.taken_back()).committee is None:
            raise ValueError(
                "module_ has a hook, a layer or an activation that partial_fit cannot train: undo "
                "that change, or train module_ yourself"
            )
        limits.check_table(X)
        offset = split_offset(fitted.offset_columns, X, offset)[1]
        offset = offset_to_predict(None, X, offset, fitted.target.had_offset)
        balanced = parameters.get("class_weight") == "balanced"
        task = self._task(y, weight, fitted.classes).continued(fitted, y, weight, balanced)
        outcome, rng = task.read(y, weight, offset), settings.random(self.random_state)
        # What a subclass adds is about the table and its ensemble, which are settled.
        options = TableModel._options(self, len(outcome.y), settings.device(self.device), clock)
        recipes = {
            f.architecture.family: f.recipe for f in self._families(options, task) if f.recipe
        }
        with options.conditions():
            fitted = update(fitted, X, task, outcome, recipes, options, rng)
        return self._adopt(fitted, options.device)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _task(self, y: Any, weight: Any, classes: Any = None) -> Task:
        raise NotImplementedError

    def _families(self, options: FitOptions, task: Task) -> list[Family]:
        raise NotImplementedError

    def _options(
        self, n_rows: int, device: torch.device, clock: Clock, verbose: bool | int | None = None
    ) -> FitOptions:
        fraction = arguments.real("validation_fraction", self.validation_fraction, 0, 1)
        if isinstance(self.cv, Integral):
            fraction = 1 / arguments.whole("cv, if a number,", self.cv, 2)
        batch_size = _or_auto("batch_size", self.batch_size, _batch_size(n_rows))
        epochs = int(np.clip(self._ROW_VISITS // n_rows, 20, 100))
        steps = math.ceil(n_rows * (1 - fraction) / batch_size)
        patience = max(math.ceil(_PATIENCE_STEPS / steps), _PATIENCE_EPOCHS)
        recipe = Recipe(
            max_epochs=_or_auto("max_epochs", self.max_epochs, epochs),
            patience=_or_auto("patience", self.patience, patience),
            averaging=arguments.real("weight_averaging", self.weight_averaging, 0),
            batch_size=batch_size,
            optimizer=settings.optimizer(self.optimizer),
            learning_rate=arguments.real("learning_rate", self.learning_rate, 0),
            weight_decay=arguments.real("weight_decay", self.weight_decay, 0),
            optimizer_params=self.optimizer_params or {},
            annealed=self.max_epochs == "auto",
            lenience=_LENIENCE if self.patience == "auto" else 0,
        )
        return FitOptions(
            owner=type(self).__name__,
            recipe=recipe,
            n_folds=arguments.whole("n_networks", self.n_networks, 1),
            validation_fraction=fraction,
            embedding_size=arguments.whole("embedding_size", self.embedding_size, 1),
            device=device,
            threads=Threads.here(min(batch_size, n_rows)),
            concurrent=device.type == "cpu",
            progress=Progress(clock, bool(self.verbose if verbose is None else verbose)),
            metric=settings.metric(self.eval_metric, self._stand_in),
            clock=clock,
            callback=settings.callback(self.callback),
            categorical_features=self.categorical_features,
            text_features=self.text_features,
            monotonic_cst=self.monotonic_cst,
        )


def _batch_size(n_rows: int) -> int:
    return int(np.clip(2 ** round(np.log2(4 * n_rows**0.5)), 32, 4096))


def _or_auto(name: str, value: Any, auto: int) -> int:
    return (
        auto if value == "auto" else arguments.whole(f"{name}, if not 'auto',", value, 1, math.inf)
    )


def _eval_pair(eval_set: Any, offset: Any, eval_offset: Any, eval_weight: Any) -> Sequence[Any]:
    if eval_set is None:
        if eval_offset is not None or eval_weight is not None:
            raise ValueError("eval_offset and eval_sample_weight need an eval_set")
        return ()
    if (offset is None) != (eval_offset is None):
        raise ValueError("with an eval_set, pass both offset and eval_offset, or neither")
    # Two rows and their two targets are a pair of pairs too, but hold no table.
    several = _is_pair if isinstance(eval_set, list) else _has_table
    if isinstance(eval_set, list | tuple) and eval_set and all(map(several, eval_set)):
        return eval_set[-1]  # as in XGBoost, the last one stops training
    if _is_pair(eval_set):
        return eval_set
    raise ValueError(f"eval_set must be (X, y) or [(X, y)], got a {type(eval_set).__name__}")


def _has_table(value: Any) -> bool:
    return _is_pair(value) and len(getattr(value[0], "shape", ())) == 2


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
