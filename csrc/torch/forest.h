// From the tensors of a Forest to a ForestView. Only shapes are checked, never contents.
#pragma once

#include <vector>

#include "core/forest.h"
#include "torch/tensors.h"

namespace deeptlf {

using ForestTensors = std::vector<Tensor>;

// `x` gives the device.
inline ForestView forest_of(const ForestTensors& fields, const Tensor& x) {
  // Positions in deeptlf_kernels.Forest.
  enum { kFeature = 0, kColumns = 3, kMissing = 6, kThreshold64 = 8 };
  enum { kGroups = 12, kCuts, kSlots, kTests, kSets, kEntryStart, kEntries, kFields };
  if (fields.size() != kFields) {
    fail("forest must be a Forest, got a list of ", fields.size(), " tensors");
  }
  auto require = [](bool ok) {
    if (!ok) fail("forest is damaged: build it with Forest's own methods, and never cast it");
  };
  auto length = [&](int field) {
    require(fields[field].dim() > 0 && fields[field].size(0) < 1 << 30);
    return int32_t(fields[field].size(0));
  };
  auto data = [&]<class T>(int field, int64_t count, ScalarType type, const T*& to) {
    const Tensor& t = fields[field];
    check_device("forest", t, x);
    require(t.scalar_type() == type && t.numel() == count && t.is_contiguous());
    to = count ? static_cast<const T*>(t.const_data_ptr()) : nullptr;
  };

  ForestView forest{.n_nodes = length(kFeature),
                    .n_features = length(kColumns),
                    .n_groups = length(kGroups),
                    .n_cuts = length(kCuts),
                    .n_slots = length(kSlots),
                    .n_set_words = length(kSets),
                    .n_entries = length(kEntries),
                    .keeps_float64 = length(kThreshold64) > 0};
  require(forest.n_groups < 1 << 29);
  data(kGroups, 4ll * forest.n_groups, ScalarType::Int, forest.groups);
  data(kCuts, forest.n_cuts, ScalarType::Long, forest.cuts);
  data(kSlots, forest.n_slots, ScalarType::Int, forest.slots);
  data(kTests, 3ll * 32 * forest.n_words(), ScalarType::Int, forest.tests);
  data(kSets, forest.n_set_words, ScalarType::Int, forest.sets);
  data(kEntryStart, forest.n_bins() + 1ll, ScalarType::Int, forest.entry_start);
  data(kEntries, forest.n_entries, ScalarType::Int, forest.entries);
  data(kMissing, length(kMissing), ScalarType::Float, forest.missing);
  require(forest.n_nodes ? forest.n_features && forest.n_groups && forest.n_slots
                         : !forest.n_groups && !forest.n_cuts);
  require(!x.is_cuda() || uintptr_t(forest.tests) % 16 == 0);
  return forest;
}

inline void check_columns(const Matrix& x, const ForestView& forest) {
  if (x.columns < forest.n_features) {
    fail("x has ", x.columns, " columns, but the forest has ", forest.n_features, " features");
  }
}

}  // namespace deeptlf
