// _native.Forest: views of a forest's trees and plan, whose arrays it keeps alive.
#pragma once

#include <map>

#include "cpu/kernels.h"
#include "python/arrays.h"

namespace deeptlf {

class NativeForest {
 public:
  ForestView forest{};
  TreesView trees{};

  // From a `Trees` and its `Plan`. Their shapes are checked here, and kernels bound their contents.
  NativeForest(const py::object& stored, const py::object& plan) : stored_(stored), plan_(plan) {
    ForestView& f = forest;
    f.n_nodes = length(stored, "feature"), f.n_features = length(stored, "columns");
    f.n_groups = length(plan, "groups"), f.n_cuts = length(plan, "cuts");
    f.n_slots = length(plan, "slots"), f.n_set_words = length(plan, "sets");
    f.keeps_float64 = length(stored, "bound64") > 0;
    f.groups = data_of<int32_t>("groups", plan.attr("groups"), 4ll * f.n_groups);
    f.cuts = data_of<int64_t>("cuts", plan.attr("cuts"), f.n_cuts);
    f.slots = data_of<int32_t>("slots", plan.attr("slots"), f.n_slots);
    f.tests = data_of<int32_t>("tests", plan.attr("tests"), 3ll * 32 * f.n_words());
    f.sets = data_of<int32_t>("sets", plan.attr("sets"), f.n_set_words);
    f.missing = data_of<float>("missing", stored.attr("missing"), length(stored, "missing"));
    trees.n_trees = length(stored, "roots");
    trees.max_nodes = lesser(length(plan, "extent"), f.n_nodes);
    trees.max_depth = lesser(length(plan, "extent", 1), f.n_nodes);
    trees.tree_start = data_of<int32_t>("tree_start", plan.attr("tree_start"), trees.n_trees + 1);
    trees.links = data_of<int32_t>("links", stored.attr("links"), 2ll * f.n_nodes);
    const bool whole = f.n_nodes ? f.n_features && f.n_groups && f.n_slots : !f.n_groups;
    if (!whole || !trees.n_trees || f.n_groups >= 1 << 29) throw py::value_error("damaged forest");
  }

  // The folds of these kernels for x, made at first use. The GIL guards them.
  const void* folds(const cpu::Kernels& kernels, const Matrix& x) {
    std::shared_ptr<const void>& kept = folds_[{&kernels, forest.wide(x)}];
    if (!kept) kept = kernels.make_folds({.x = x, .forest = forest, .trees = trees});
    return kept.get();
  }

 private:
  static int32_t length(const py::object& owner, const char* name, int dim = 0) {
    const int64_t size = owner.attr(name).cast<py::array>().shape(dim);
    if (size >= 1 << 30) throw py::value_error(std::string(name) + " is too long");
    return int32_t(size);
  }

  py::object stored_, plan_;
  std::map<std::pair<const cpu::Kernels*, bool>, std::shared_ptr<const void>> folds_;
};

}  // namespace deeptlf
