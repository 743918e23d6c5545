"""Writes the steps of a program. csrc/core/program.h defines them, and trusts what it is given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _C
from ...forest import Forest
from ...ops.tree_linear import build_table

_LINE_BYTES = 64
StepKind = IntEnum(
    "StepKind",
    "ZERO COPY ADD SCORES FLAGS LOOK_UP WAVES DENSE CLAMP TREE_LINEAR SOFT_TREES HARD_FOREST "
    "FINISH",
    start=0,
)


class NoProgram(Exception):
    """The module does something that no step does."""


class Span(NamedTuple):
    """Some columns of a buffer; or, with no stride, of the input."""

    start: int = 0
    stride: int = 0
    first: int = 0
    width: int = 0

    def split(self, *widths: int) -> list[Span]:
        require(sum(widths) == self.width)
        firsts = np.cumsum([self.first, *widths]).tolist()
        return [self._replace(first=f, width=w) for f, w in zip(firsts, widths, strict=False)]


class Step(NamedTuple):
    kind: StepKind
    out: Span
    source: Span = Span()
    size: int = 0
    number: int = 0
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    indices: np.ndarray | None = None
    forest: tuple[np.ndarray, ...] = ()


def require(condition: bool | Tensor) -> None:
    if not condition:
        raise NoProgram


class Builder:
    """Each method appends a step. Tensors are copied, and their shapes checked against the spans.

    `zeros`, `dense` and `tree_linear` write whole buffers, with the padding.
    """

    def __init__(self, n_columns: int, n_outputs: int, dtype: torch.dtype) -> None:
        self.x, self.dtype, self.line = Span(width=n_columns), dtype, _LINE_BYTES // dtype.itemsize
        self.steps: list[Step] = []
        self.n_outputs = n_outputs
        self._used = self._row_size = 0

    def program(self) -> _C.Program:
        doubles = self.dtype == torch.float64
        return _C.Program(tuple(self.steps), doubles, self.x.width, self.n_outputs)

    @contextmanager
    def one_pass(self, block_rows: int) -> Iterator[Span]:
        """All rows take the steps inside, a block at a time, and the span joins the result."""
        self._used = self._row_size = 0
        yield (out := self.zeros(self.n_outputs))
        self._add(StepKind.FINISH, out, size=block_rows, number=self._row_size)

    def buffer(self, width: int) -> Span:
        span = Span(self._used, self._padded(max(width, 1)), 0, width)
        self._used += span.stride
        self._row_size = max(self._row_size, self._used)
        return span

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Buffers made inside are used again afterwards."""
        used = self._used
        yield
        self._used = used

    def zeros(self, width: int) -> Span:
        self._add(StepKind.ZERO, out := self.buffer(width))
        return out

    def copy(self, source: Span, out: Span) -> None:
        require(source.width == out.width)
        self._add(StepKind.COPY, out, source=source)

    def add(self, source: Span, factor: float, out: Span) -> None:
        require(source.width == out.width)
        self._add(StepKind.ADD, out, source=source, weight=self._constant(factor, 1))

    def scores(self, columns: Tensor, knots: Tensor, scores: Tensor, out: Span) -> None:
        """Each column of x on its own polyline, which is level beyond its ends. A gap is 0."""
        shape = (out.width, max(knots.shape[1], 2))
        bias, weight = (self._array(t, shape, torch.float64) for t in (knots, scores))
        indices = self._indices(out.width, self.x, columns)
        self._add(StepKind.SCORES, out, size=shape[1], weight=weight, bias=bias, indices=indices)

    def flags(self, columns: Tensor, codes: Tensor, for_gaps: Tensor, out: Span) -> None:
        """Whether each column of x holds its code, which a negative one never is."""
        indices = self._indices(out.width, self.x, columns, codes)
        self._add(StepKind.FLAGS, out, bias=self._array(for_gaps, (out.width,)), indices=indices)

    def look_up(self, columns: Tensor, sizes: Tensor, table: Tensor, out: Span) -> None:
        """`table` has, for each column of x, a row for its gaps and then one for each code."""
        require((sizes >= 0).all() and out.width == len(columns) * table.shape[1])
        weight = self._array(table, (int((sizes + 1).sum()), table.shape[1]))
        indices = self._indices(len(sizes), self.x, columns, sizes, (sizes + 1).cumsum(0) - sizes)
        self._add(StepKind.LOOK_UP, out, size=table.shape[1], weight=weight, indices=indices)

    def waves(
        self, source: Span, columns: Tensor, phase: Tensor, rate: Tensor, mix: Tensor, out: Span
    ) -> None:
        """`mix[j] @ sin(phase[j] + rate[j] * source[columns[j]])`, as `[outputs, columns]`."""
        n, n_waves = phase.shape
        self._add(
            StepKind.WAVES,
            out,
            source=source,
            size=n_waves,
            number=n,
            weight=self._array(mix.permute(1, 2, 0), (out.width / n, n_waves, n)),
            bias=self._array(torch.stack([phase.T, rate.T], 1) / (2 * math.pi), (n_waves, 2, n)),
            indices=self._indices(n, source, columns),
        )

    def dense(
        self,
        source: Span,
        weight: Tensor,
        bias: Tensor,
        out: Span,
        *,
        add: bool,
        activation: int = 0,
    ) -> None:
        """`activation(source @ weight + bias)`, with what `out` holds inside it if `add`."""
        require(weight.shape == (source.width, out.width) and bias.shape == (out.width,))
        spare, lines = (0, out.stride - out.width), out.stride // self.line
        panels = F.pad(weight, spare).unflatten(1, (lines, self.line)).transpose(0, 1)
        self._add(
            StepKind.DENSE,
            out,
            source=source,
            size=activation,
            number=add,
            weight=self._array(panels),
            bias=self._array(F.pad(bias, spare)),
        )

    def add_constant(self, constant: Tensor, out: Span) -> None:
        self.dense(Span(), constant.new_empty(0, out.width), constant, out, add=True)

    def clamp(self, low: float, high: float, out: Span) -> None:
        bias, weight = self._constant(low, out.width), self._constant(high, out.width)
        self._add(StepKind.CLAMP, out, weight=weight, bias=bias)

    def tree_linear(self, forest: Forest, weight: Tensor) -> Span:
        require(len(weight) == forest.n_nodes)
        if not forest.n_nodes:
            return self.zeros(weight.shape[1])
        out = self.buffer(weight.shape[1])
        padded = F.pad(weight.to(self.dtype), (0, out.stride - out.width))
        table = self._array(build_table(forest, padded))
        self._add(StepKind.TREE_LINEAR, out, weight=table, forest=self._forest(self.x, forest))
        return out

    def add_soft_trees(
        self, source: Span, weight: Tensor, bias: Tensor, leaves: Tensor, out: Span
    ) -> None:
        """The sum of the trees of `neurotree`, with a tree to a lane."""
        (n_trees, n_gates), depth = bias.shape, leaves.shape[1].bit_length() - 1
        require(depth > 0 and n_gates in (depth, 2**depth - 1))
        n_lines, factor = self._padded(n_trees) // self.line, -1 / math.log(2)

        def in_lines(trees: Tensor, size: int) -> np.ndarray:
            lines = F.pad(trees, (0, 0, 0, -n_trees % self.line)).unflatten(0, (-1, self.line))
            return self._array(lines.mT, (n_lines, size, self.line))

        others = torch.cat([factor * bias, leaves.mT.flatten(1)], 1)
        self._add(
            StepKind.SOFT_TREES,
            out,
            source=source,
            size=depth,
            number=n_lines,
            weight=in_lines(factor * weight.flatten(1), n_gates * source.width),
            bias=in_lines(others, n_gates + out.width * 2**depth),
            indices=np.array([n_gates], np.int32),
        )

    def add_hard_forest(
        self, source: Span, forest: Forest, leaves: Tensor, tree_output: Tensor, out: Span
    ) -> None:
        require(forest.n_trees > 0)
        self._add(
            StepKind.HARD_FOREST,
            out,
            source=source,
            weight=self._array(leaves, (forest.n_leaves, 1)),
            indices=self._indices(forest.n_trees, out, tree_output),
            forest=self._forest(source, forest),
        )

    def _add(self, kind: StepKind, out: Span, **fields: object) -> None:
        if out.width:
            self.steps.append(Step(kind, out, **fields))  # type: ignore[arg-type]

    def _padded(self, width: int) -> int:
        return -(-width // self.line) * self.line

    def _constant(self, value: float, count: int) -> np.ndarray:
        return torch.full([count], value, dtype=self.dtype).numpy()

    def _array(
        self,
        tensor: Tensor,
        shape: tuple[float, ...] | None = None,
        dtype: torch.dtype | None = None,
    ) -> np.ndarray:
        """PyTorch's memory starts on a line, which NumPy's need not."""
        copy = tensor.to(dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)
        require(shape in (None, copy.shape) and bool(np.isfinite(copy.numpy()).all()))
        return copy.numpy()

    def _indices(self, count: int, source: Span, columns: Tensor, *others: Tensor) -> np.ndarray:
        require(all(each.shape == (count,) for each in (columns, *others)))
        require(((columns >= 0) & (columns < source.width)).all())
        return torch.stack([columns, *others], 1).int().numpy()

    def _forest(self, source: Span, forest: Forest) -> tuple[np.ndarray, ...]:
        require(forest.n_features <= source.width)
        return tuple(field.clone().numpy() for field in forest)
