"""What an estimator does once it is fitted, whatever its family and task."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from . import explaining, saving, summary
from .fitting.fitted import Fitted
from .fitting.offsets import offset_to_predict
from .storage import pickles
from .tables import readers


class FittedModel(BaseEstimator):
    """`fit` and `load` hand it a `Fitted` through `_adopt`."""

    _fitted: Fitted

    @property
    def module_(self) -> Any:
        check_is_fitted(self)
        self._fitted = self._fitted.lend()
        return self._fitted.lent

    @module_.setter
    def module_(self, module: torch.nn.Module) -> None:
        check_is_fitted(self)
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module_ must be a torch.nn.Module, got {type(module).__name__}")
        self._fitted = replace(self._fitted, committee=None, lent=module)

    @property
    def best_score_(self) -> float:
        check_is_fitted(self)
        review = self._fitted.review
        return np.nan if review is None or review.score is None else review.score

    @property
    def feature_importances_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._fitted.importances

    @property
    def oof_prediction_(self) -> np.ndarray:
        check_is_fitted(self)
        if self._fitted.oof is None:
            raise AttributeError(
                "this model has no oof_prediction_. A model file leaves it out, where a pickle "
                "keeps it. A fit makes none if it is interrupted, or past 2^24 values with "
                "fit_dataset or more than 16 outputs: use sklearn's cross_val_predict."
            )
        return self._fitted.oof

    def summary(self) -> str:
        """What the fit did, as plain text. A notebook shows the same below the estimator.

        It has each family's validation score and weight, and for each column its importance and
        how it was read, or why it was dropped.
        """
        check_is_fitted(self)
        return summary.as_text(self._fitted)

    def prepare(self) -> Self:
        """Go back to fast predictions, with the weights that `module_` has now.

        Later changes count once `module_` has been read again. A module with a hook or a layer of
        your own goes on running as it is.
        """
        check_is_fitted(self)
        self._serve(self._fitted.taken_back())
        return self

    def to_tensor(self, X: Any) -> Tensor:
        """X as the tensor that `module_` takes, on the CPU: codes for categories, NaN for gaps."""
        first, *others = self._tables(X)
        return torch.from_numpy(np.concatenate([first, *others])) if others else first

    def explain(self, X: Any, background: Any = None) -> Any:
        """Reasons for each row, as a `shap.Explanation`. It needs the `explain` extra.

        A row has a value for each of the table's columns, and for each output if there are several.
        With the base value they add up to its prediction on the link scale, without any offset.

        Parameters
        ----------
        X : a table in memory, as for `fit`
        background : a second table, which is required
            Typical rows to compare with, such as those of the fit. Of more than 100, a fixed sample
            is used.
        """
        check_is_fitted(self)
        X, background = self._features(X), self._features(background)
        return explaining.explain(self._fitted, X, background, type(self).__name__)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `deeptlf_kernels.load` reads it."""
        check_is_fitted(self)
        saving.save(self, self._fitted, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX graph from `to_tensor(X)` to `predict_proba(X)`, or else `predict(X)`."""
        from . import onnx as onnx_export

        check_is_fitted(self)
        onnx_export.export(self._fitted, path)

    def __dir__(self) -> list[str]:
        # A notebook's display reads all that is listed, and reading `module_` slows predictions.
        return [name for name in object.__dir__(self) if name != "module_" and hasattr(self, name)]

    def _repr_html_inner(self) -> str:
        fitted = vars(self).get("_fitted")
        return estimator_html_repr(self) + (summary.as_html(fitted) if fitted else "")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        shown = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self), **shown}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_fitted": pickles.pack(self._fitted)} if "_fitted" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in ("_fitted", "module_")})
        if (core := state.get("_fitted")) is not None:
            self._serve(pickles.unpack(core) if isinstance(core, dict) else core.upgraded())

    def _serve(self, fitted: Fitted) -> None:
        _ = fitted.program  # now, so that no request waits for it, and forked workers share it
        self._fitted = fitted

    def _adopt(
        self, fitted: Fitted, device: torch.device, interrupt: KeyboardInterrupt | None = None
    ) -> Self:
        """Become this model, and only then pass on the `interrupt` that cut its fit short."""
        fitted.place(device)
        self._serve(fitted)
        self.history_ = fitted.history
        columns = fitted.offset_columns or fitted.reader
        self.n_features_in_ = len(columns.names)
        self.__dict__.pop("feature_names_in_", None)
        if columns.named:
            self.feature_names_in_ = np.array(columns.names, dtype=object)
        if interrupt:
            raise interrupt
        return self

    def _stand_in(self, fitted: Fitted, rows: Any, output: np.ndarray, own: np.ndarray) -> Self:
        """For a scorer during a fit: it knows the `output` and `own` offset of the table `rows`."""

        def each_row(X: Any, offset: Any, read: Callable[..., np.ndarray]) -> Any:
            if X is not rows:
                raise ValueError("a scorer must predict the very X that it is given")
            shift = own if offset is None else np.atleast_2d(np.transpose(offset)).T
            return read(fitted.target.margin(output) + shift, output)

        twin = object.__new__(type(self))
        twin.__dict__ = vars(self) | {"_fitted": fitted, "_each_row": each_row, "history_": []}
        return twin

    def _features(self, X: Any) -> Any:
        columns = self._fitted.offset_columns
        return X if columns is None or X is None else columns.drop(X)

    def _tables(self, X: Any) -> Iterator[Tensor]:
        check_is_fitted(self)
        return readers.chunks(self._fitted.reader, self._features(X), type(self).__name__)

    def _each_row(self, X: Any, offset: Any, read: Callable[..., np.ndarray]) -> Any:
        """`read(margin, output)` of a run of rows at a time, so that only the result grows."""
        check_is_fitted(self)
        fitted = self._fitted
        offset = offset_to_predict(fitted.offset_columns, X, offset, fitted.target.had_offset)
        return _joined(read(*pair) for pair in fitted.margins(self._tables(X), offset))


def _joined(parts: Iterator[np.ndarray]) -> np.ndarray:
    """In one growing buffer. A list of small parts would keep glibc from using the memory between
    them again, and the process would grow by every run's rows x classes."""
    data = bytearray()
    for part in parts:
        data += part.tobytes()
    return np.frombuffer(data, part.dtype).reshape(-1, *part.shape[1:])
