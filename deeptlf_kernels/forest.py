"""`Forest`: the inner nodes of a tree ensemble, as the tensors that the operators take."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deeptlf_runtime.ensemble import Margin
from deeptlf_runtime.importers import ModelFile, import_model
from deeptlf_runtime.plan import make_plan
from deeptlf_runtime.trees import DTYPES, MAX_FEATURES, Trees, distinct, to_float32, validate

from .torch_private import register_namedtuple

FORMAT_VERSION = 1
# A tensor sent to a spawned process must live until that has started, so pickles share this one.
_PICKLED_VERSION = torch.tensor(FORMAT_VERSION, device="cpu")


class Forest(NamedTuple):
    """Trees in stored order, each tree's inner nodes breadth first, left before right.

    `feature` (int32), `threshold` (float32) and `default_left` (bool) have one entry per node. A
    row goes left when `x[feature] < threshold`; the threshold of a categorical node is NaN. Treat
    them as read-only: the kernels read a plan that is derived once, when the forest is built. The
    other fields are private. Make one with `from_model`, `from_file` or `from_arrays`.

    Examples
    --------
    >>> import deeptlf_kernels as dk
    >>> dk.Forest.from_arrays([0, 2], [0.5, 1.5], default_left=[True, False])
    Forest(n_trees=2, n_nodes=2, n_features=3, device='cpu')
    """

    # The operators index these by position (csrc/torch/forest.h), so only ever append.
    # No name may begin with another: torch.export rewrites its guards by plain text replacement.
    feature: Tensor
    threshold: Tensor
    default_left: Tensor
    # The rest of `Trees`.
    columns: Tensor
    roots: Tensor
    links: Tensor
    missing: Tensor
    rule: Tensor
    bound64: Tensor
    category_node: Tensor
    category32: Tensor
    category64: Tensor
    # The `Plan`.
    groups: Tensor
    cuts: Tensor
    slots: Tensor
    tests: Tensor
    sets: Tensor
    entry_start: Tensor
    entries: Tensor
    tree_start: Tensor
    extent: Tensor

    @classmethod
    def from_model(
        cls, model: Any, *, n_rounds: int | None = None, missing: float | None = None
    ) -> "Forest":
        """Flatten a fitted XGBoost, LightGBM, CatBoost or scikit-learn ensemble.

        Parameters
        ----------
        model, n_rounds, missing
            As for `TreeModel.from_model`.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> dk.Forest.from_model(xgboost.XGBRegressor(n_estimators=5).fit(x, x[:, 0])).n_trees
        5
        """
        return from_trees(import_model(model, n_rounds=n_rounds, missing=missing).trees)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> "Forest":
        """Flatten a file that XGBoost, LightGBM or CatBoost saved. None of them need be installed.

        Parameters
        ----------
        path, **options
            As for `TreeModel.from_file`. The options are `n_rounds` and `missing`.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> xgboost.XGBRegressor(n_estimators=5).fit(x, x[:, 0]).save_model("model.ubj")
        >>> dk.Forest.from_file("model.ubj", n_rounds=3).n_trees
        3
        """
        return cls.from_model(ModelFile.read(path), **options)

    @classmethod
    def from_arrays(
        cls,
        feature: ArrayLike | Tensor,
        threshold: ArrayLike | Tensor,
        default_left: ArrayLike | Tensor,
        *,
        n_features: int | None = None,
    ) -> "Forest":
        """Hand-made tests, each a one-split tree: left when `x[feature] < threshold`.

        Parameters
        ----------
        feature : integers of shape [n_nodes]
            The column that each test reads.
        threshold : numbers of shape [n_nodes]
            They are rounded to float32, as float64 input is.
        default_left : booleans of shape [n_nodes]
            Whether NaN goes left.
        n_features : int, optional
            By default, one more than the highest feature.

        Examples
        --------
        >>> import deeptlf_kernels as dk
        >>> dk.Forest.from_arrays([0], [0.5], [True], n_features=4).n_features
        4
        """
        index = _vector("feature", feature, "iu", "integers")
        limit = _vector("threshold", threshold, "iuf", "real numbers")
        left = _vector("default_left", default_left, "biu", "booleans")
        n = len(index)
        if not n == len(limit) == len(left):
            raise ValueError(
                "feature, threshold and default_left must have one length, "
                f"got {n}, {len(limit)} and {len(left)}"
            )
        if not np.isin(left, (0, 1)).all():
            raise ValueError("default_left must hold booleans, or 0 and 1")
        if n and not 0 <= index.min() <= index.max() < MAX_FEATURES:
            raise ValueError(
                f"feature must lie in [0, {MAX_FEATURES:,}), got {index.min()} to {index.max()}"
            )
        if n_features is None:
            n_features = int(index.max()) + 1 if n else 0
        unused = Trees(*(np.empty(0, dtype) for dtype in DTYPES.values()))
        return from_trees(
            unused._replace(
                feature=index.astype(np.int32),
                threshold=to_float32(limit),
                default_left=left.astype(bool),
                columns=np.empty((n_features, 0), np.uint8),
                roots=np.arange(n, dtype=np.int32),
                links=~np.arange(2 * n, dtype=np.int32).reshape(n, 2),
            )
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "Forest":
        """Validate and rebuild, on the CPU, the forest whose `state()` this is.

        Parameters
        ----------
        state : mapping of str to Tensor
            On any device that has contents.

        Examples
        --------
        >>> import deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0, 0], [0.5, 0.5], default_left=[True, True])
        >>> dk.Forest.from_state(forest.state()).n_nodes
        2
        """
        if any(tensor.is_meta for tensor in state.values()):
            raise ValueError("the stored forest is on the meta device, and so has no contents")
        if "version" in state and state["version"].dim():
            raise ValueError("invalid forest: its version is not a single number")
        if "version" in state and state["version"].item() != FORMAT_VERSION:
            raise ValueError(
                f"the stored forest has format version {state['version'].item()}, and this "
                f"release reads version {FORMAT_VERSION}: upgrade deeptlf_kernels"
            )
        if absent := [name for name in ("version", *Trees._fields) if name not in state]:
            raise ValueError(f"the stored forest lacks {', '.join(absent)}")
        if narrow := [name for name in Trees._fields if state[name].dtype == torch.bfloat16]:
            raise ValueError(f"invalid forest: {narrow[0]} was cast to bfloat16")
        return from_trees(Trees(*(state[name].numpy(force=True) for name in Trees._fields)))

    def state(self) -> dict[str, Tensor]:
        """What to store: the trees and a format version, without the plan.

        Examples
        --------
        >>> import deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0, 0], [0.5, 0.5], default_left=[True, True])
        >>> forest.state()["threshold"]
        tensor([0.5000, 0.5000])
        """
        version = torch.tensor(FORMAT_VERSION, device=self.feature.device)
        return {"version": version} | {name: getattr(self, name) for name in Trees._fields}

    @property
    def n_nodes(self) -> int:
        return self.feature.shape[0]

    @property
    def n_trees(self) -> int:
        return self.roots.shape[0]

    @property
    def n_leaves(self) -> int:
        return self.links.shape[0] + self.n_trees

    @property
    def n_features(self) -> int:
        return self.columns.shape[0]

    def to(self, device: torch.device | str | int) -> "Forest":
        """The same forest on another device.

        Parameters
        ----------
        device : torch.device, str or int
            A forest has no dtype to change.

        Examples
        --------
        >>> import deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0, 0], [0.5, 0.5], default_left=[True, True])
        >>> forest.to("meta").threshold.is_meta
        True
        """
        if isinstance(device, torch.dtype):
            raise TypeError(f"Forest.to takes a device, not {device}: a cast would move thresholds")
        return Forest(*(field.to(device=device) for field in self))

    def unique(self) -> "Forest":
        """Each distinct test once, in order of first use. It keeps no trees: `n_trees` is 0.

        Examples
        --------
        >>> import deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0, 0], [0.5, 0.5], default_left=[True, True])
        >>> forest.unique().n_nodes
        1
        """
        return from_trees(distinct(trees_of(self))).to(self.feature.device)

    def __repr__(self) -> str:
        return (
            f"Forest(n_trees={self.n_trees}, n_nodes={self.n_nodes}, "
            f"n_features={self.n_features}, device='{self.feature.device}')"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle outlives the release that wrote it, so it holds the trees and not the plan.
        if self.feature.is_meta:
            return Forest, tuple(self)
        return _unpickle, (self.state() | {"version": _PICKLED_VERSION},)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forest":
        with torch.inference_mode(False):
            return Forest(*(field.clone() for field in self))


def from_trees(trees: Trees) -> Forest:
    validate(trees)
    # Copies, so that the forest shares no memory with arrays that the caller may change.
    return Forest(*(_tensor(array) for array in (*trees, *make_plan(trees))))


def trees_of(forest: Forest) -> Trees:
    return Trees(*(getattr(forest, name).numpy(force=True) for name in Trees._fields))


def leaf_tensors(margin: Margin, dtype: type) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `leaves`, `bias` and `tree_output` of `hard_forest`, in a NumPy `dtype`."""
    leaves, base, output = margin.arrays(dtype)
    return _tensor(leaves), _tensor(base), None if output is None else _tensor(output)


def _tensor(array: np.ndarray) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array.copy()).clone(memory_format=torch.contiguous_format)


def _unpickle(state: dict[str, Tensor]) -> Forest:
    """Pickles name this function, so it must keep its name."""
    return Forest.from_state(state).to(state["feature"].device)


def _vector(name: str, values: ArrayLike | Tensor, kinds: str, expected: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}")
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold {expected}, got {array.dtype}")
    return array


torch.serialization.add_safe_globals([_unpickle])
register_namedtuple(Forest, "deeptlf_kernels.Forest")
