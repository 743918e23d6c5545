// What each kernel takes. Pointers are to contiguous arrays, and outputs need no initial value.
// No size is zero. The soft-tree kernels and the weights of tree_linear are float32 or float64.
#pragma once

#include "core/forest.h"
#include "core/soft_forest.h"

namespace deeptlf {

struct EncodeParams {
  Matrix x;
  ForestView forest;
  int32_t* words;  // [rows, n_words]
};

struct UnpackParams {
  Matrix words;  // int32, whatever its dtype says
  int64_t n_nodes;
  int element_size;
  uint64_t one;  // the bits of 1 in the output's type
  void* out;     // [rows, n_nodes]
};

// The table of tree_linear is [chunks, bins, width]: outputs are cut into chunks of whole cache
// lines, so that one chunk's table is contiguous and stays in cache. Padding columns are zero.
struct TableShape {
  static constexpr int kLine = 16, kMaxWidth = 64;
  int64_t chunks, bins;
  int width;

  DEEPTLF_INLINE TableShape(const ForestView& forest, int64_t outputs)
      : chunks(ceil_div(outputs, kMaxWidth)),
        bins(forest.n_bins()),
        width(int(round_up(ceil_div(outputs, greater<int64_t>(chunks, 1)), kLine))) {}

  DEEPTLF_INLINE int64_t chunk_size() const { return bins * width; }
  DEEPTLF_INLINE int64_t size() const { return chunks * chunk_size(); }
};

struct TreeLinearParams {
  Matrix x;
  ForestView forest;
  Dtype dtype;
  int64_t outputs;
  const void* weight;  // [n_nodes, outputs], or null to use `table` as it is
  const void* bias;    // [outputs], or null
  Matrix grad;         // backward only
  void* table;         // built from `weight` where both are given; workspace for a GPU's backward
  void* out;           // [rows, outputs]; backward, [n_nodes, outputs]
};

struct LeafWeightsParams {
  Matrix nodes;  // [rows * trees, 2^depth - 1]
  Matrix grad;   // backward only
  int depth;
  void* out;
};

struct NeuroTreeParams {
  static constexpr int64_t kTile = 64;
  Matrix x;
  Matrix grad;  // backward only
  const void *weight, *bias, *leaves;
  int64_t trees, gates, outputs;
  int depth;
  void* out;  // [rows, outputs]; backward, the gradient of x or null
  void *grad_weight, *grad_bias, *grad_leaves;
  void* kept;  // the gates, [tiles of rows, trees * gates, kTile]; null to compute them twice
};

// The forest may have no nodes, if every tree is one leaf. `x` may be of any type.
struct SoftForestParams {
  Matrix x;
  Matrix grad;  // backward only
  ForestView forest;
  TreesView trees;
  Dtype dtype;  // of all else
  int64_t outputs;
  const void *threshold, *sharpness, *leaves;  // leaves is [n_leaves, width()]
  const int32_t* tree_output;  // [trees], or null if a leaf has a value for every output
  void* out;  // [rows, outputs]; backward, the gradient of x, [rows, x.columns], or null
  void *grad_threshold, *grad_sharpness, *grad_leaves;
  void* workspace;  // a GPU's

  DEEPTLF_INLINE int64_t width() const { return tree_output ? 1 : outputs; }

  DEEPTLF_INLINE int64_t first_output(int32_t tree) const {
    return tree_output ? lesser<int64_t>(uint32_t(tree_output[tree]), outputs - 1) : 0;
  }
};

// Also leaf_index's, which reads nothing from `dtype` to `tree_output`.
struct HardForestParams {
  Matrix x;
  ForestView forest;
  TreesView trees;
  const float* threshold;  // [n_nodes], or null. Where it is not NaN, it replaces a numeric node's.
  Dtype dtype;
  int64_t outputs;
  const void* leaves;          // [n_leaves, width()]
  const void* bias;            // [outputs], or null
  const void* grad;            // [rows, outputs], backward only
  const int32_t* tree_output;  // [trees], or null if a leaf has a value for every output
  void* out;  // [rows, outputs]; backward, [n_leaves, width()]; for leaf_index, int32 [rows, trees]
  void* workspace;  // a GPU's
  // These two are the CPU's alone.
  int64_t bias_stride;  // 0, or `outputs` if each row has a bias of its own
  const void* folds;    // what `make_folds` gave for this forest and type of x, or null

  DEEPTLF_INLINE int32_t n_leaves() const { return forest.n_nodes + trees.n_trees; }
  DEEPTLF_INLINE int64_t width() const { return tree_output ? 1 : outputs; }

  DEEPTLF_INLINE int64_t first_output(int32_t tree) const {
    return tree_output ? lesser<int64_t>(uint32_t(tree_output[tree]), outputs - 1) : 0;
  }

  DEEPTLF_INLINE bool moved(int32_t node) const {
    return threshold && threshold[node] == threshold[node] && forest.tests[node] >= 0;
  }
};

}  // namespace deeptlf
