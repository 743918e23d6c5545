// A model prepared for prediction: steps that each read and write some columns of a block of rows.
// estimators/serving/builder.py makes them, and answers for their sizes and indices.
#pragma once

#include "core/soft_forest.h"

namespace deeptlf {

// A line is 64 bytes, whatever the instruction set. Buffers and weights are padded to whole lines.
template <class T>
constexpr int kLine = 64 / sizeof(T);

// Columns [first, first + width) of a buffer whose rows are `stride` long. Before it lie buffers
// whose strides add up to `start`. With no stride it is the program's input.
struct Span {
  int64_t start, stride, first, width;
};

// Arrays are of the program's type, and `index` is int32. A step that adds to `out` says "+=".
enum class StepKind {
  // out = 0
  kZero,
  // out = in
  kCopy,
  // out += in * weight[0]
  kAdd,
  // out[j] = 0 for a gap, or x[index[j]] on the polyline through (bias[j], weight[j]), which are
  // `size` doubles each
  kScores,
  // out[j] = bias[j] for a gap, or whether x[index[j, 0]] is the code index[j, 1]
  kFlags,
  // `size` values for each j: the row of `weight` for x[index[j, 0]], which has index[j, 1] codes
  // from row index[j, 2] on. The row before those is for anything else.
  kLookUp,
  // out[o, j] = sum over `size` waves w of weight[o, w, j] sin(2 pi (bias[w, 0, j] + bias[w, 1, j]
  // in[index[j]])), with j < count
  kWaves,
  // out = activation(bias + in @ weight), which also takes in the old `out` if `count` is 1. The
  // activation is `size`, and `weight` is [out's lines, in, line].
  kDense,
  // out = out, held between bias and weight
  kClamp,
  // out = tree_linear(x), of the table in `weight`
  kTreeLinear,
  // out += the sum of `count` lines of soft trees of depth `size`, which have index[0] gates. A
  // line has weight[gates, in, line], and in `bias` its [gates, line] and then its leaves
  // [out, leaves, line]. A gate is 1 / (1 + 2^logit).
  kSoftTrees,
  // out += hard_forest(in), with a value for each leaf in `weight` and each tree's output in
  // `index`
  kHardForest,
  // result += out. It ends a pass over the rows, which takes up to `size` of them at a time. The
  // strides of that pass's live buffers add up to `count` at most.
  kFinish,
};

enum class Activation { kNone, kRelu, kSwish };

struct Step {
  StepKind kind;
  Span in, out;
  int64_t size, count;
  const void *weight, *bias;
  const int32_t* index;
  ForestView forest;
  TreesView trees;
};

struct ProgramParams {
  Matrix x;
  Dtype dtype;
  const Step* steps;  // the last is a kFinish
  int64_t n_steps;
  int64_t outputs;
  double* result;  // [rows, outputs]
};

}  // namespace deeptlf
