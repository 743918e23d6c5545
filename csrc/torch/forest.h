// From the tensors of a Forest to a ForestView. Only shapes are checked, never contents.
#pragma once

#include <vector>

#include "core/forest.h"
#include "torch/tensors.h"

namespace deeptlf {

using ForestTensors = std::vector<Tensor>;

class ForestFields {
 public:
  // Positions in deeptlf_kernels.Forest.
  enum { kFeature = 0, kColumns = 3, kRoots, kLinks, kMissing, kThreshold64 = 8 };
  enum { kGroups = 12, kCuts, kSlots, kTests, kSets, kEntryStart, kEntries };
  enum { kTreeStart = kEntries + 1, kExtent, kFields };

  // `x` gives the device.
  ForestFields(const ForestTensors& fields, const Tensor& x) : fields_(fields), x_(x) {
    if (fields.size() != kFields) {
      fail("forest must be a Forest, got a list of ", fields.size(), " tensors");
    }
  }

  static void require(bool ok) {
    if (!ok) fail("forest is damaged: build it with Forest's own methods, and never cast it");
  }

  int32_t length(int field, int dim = 0) const {
    require(fields_[field].dim() > dim && fields_[field].size(dim) < 1 << 30);
    return int32_t(fields_[field].size(dim));
  }

  template <class T>
  void data(int field, int64_t count, ScalarType type, const T*& to) const {
    const Tensor& t = fields_[field];
    check_device("forest", t, x_);
    require(t.scalar_type() == type && t.numel() == count && t.is_contiguous());
    to = count ? static_cast<const T*>(t.const_data_ptr()) : nullptr;
  }

 private:
  const ForestTensors& fields_;
  const Tensor& x_;
};

inline ForestView forest_of(const ForestTensors& fields, const Tensor& x) {
  const ForestFields f(fields, x);
  ForestView forest{.n_nodes = f.length(f.kFeature),
                    .n_features = f.length(f.kColumns),
                    .n_groups = f.length(f.kGroups),
                    .n_cuts = f.length(f.kCuts),
                    .n_slots = f.length(f.kSlots),
                    .n_set_words = f.length(f.kSets),
                    .n_entries = f.length(f.kEntries),
                    .keeps_float64 = f.length(f.kThreshold64) > 0};
  f.require(forest.n_groups < 1 << 29);
  f.data(f.kGroups, 4ll * forest.n_groups, ScalarType::Int, forest.groups);
  f.data(f.kCuts, forest.n_cuts, ScalarType::Long, forest.cuts);
  f.data(f.kSlots, forest.n_slots, ScalarType::Int, forest.slots);
  f.data(f.kTests, 3ll * 32 * forest.n_words(), ScalarType::Int, forest.tests);
  f.data(f.kSets, forest.n_set_words, ScalarType::Int, forest.sets);
  f.data(f.kEntryStart, forest.n_bins() + 1ll, ScalarType::Int, forest.entry_start);
  f.data(f.kEntries, forest.n_entries, ScalarType::Int, forest.entries);
  f.data(f.kMissing, f.length(f.kMissing), ScalarType::Float, forest.missing);
  f.require(forest.n_nodes ? forest.n_features && forest.n_groups && forest.n_slots
                           : !forest.n_groups && !forest.n_cuts);
  return forest;
}

inline TreesView trees_of(const ForestTensors& fields, const Tensor& x) {
  const ForestFields f(fields, x);
  TreesView trees{.n_trees = f.length(f.kRoots),
                  .max_nodes = lesser(f.length(f.kExtent), f.length(f.kFeature)),
                  .max_depth = lesser(f.length(f.kExtent, 1), f.length(f.kFeature))};
  if (!trees.n_trees) fail("forest has no trees: it is empty, or comes from Forest.unique()");
  f.data(f.kTreeStart, trees.n_trees + 1, ScalarType::Int, trees.tree_start);
  f.data(f.kLinks, 2ll * f.length(f.kFeature), ScalarType::Int, trees.links);
  return trees;
}

inline void check_columns(const Matrix& x, const ForestView& forest) {
  if (x.columns < forest.n_features) {
    fail("x has ", x.columns, " columns, but the forest has ", forest.n_features, " features");
  }
}

}  // namespace deeptlf
