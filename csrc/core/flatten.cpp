#include "core/flatten.h"

#include <stdexcept>
#include <string>

namespace deeptlf {
namespace {

[[noreturn]] void fail(const std::string& problem) {
  throw std::invalid_argument("inconsistent model: " + problem);
}

}  // namespace

FlatTrees breadth_first(std::span<const int64_t> tree_start, std::span<const int64_t> left,
                        std::span<const int64_t> right) {
  using std::to_string;
  const int64_t total = std::ssize(left);
  if (std::ssize(right) != total) fail("the lists of left and right children differ in length");
  if (total > INT32_MAX) fail("more than 2^31 nodes");
  if (tree_start.empty() || tree_start.front() != 0 || tree_start.back() != total) {
    fail("the trees' sizes do not add up to the " + to_string(total) + " nodes");
  }

  FlatTrees flat;
  std::vector<bool> seen(total);
  for (size_t tree = 0; tree + 1 < tree_start.size(); ++tree) {
    const int64_t first = tree_start[tree], end = tree_start[tree + 1];
    if (end <= first || end > total) fail("tree " + to_string(tree) + " has no nodes");

    auto visit = [&](int64_t child) {
      if (child < 0 || child >= end - first) {
        fail("child " + to_string(child) + " is out of range in tree " + to_string(tree) +
             ", which has " + to_string(end - first) + " nodes");
      }
      if (seen[first + child]) {
        fail("node " + to_string(child) + " of tree " + to_string(tree) +
             " is reached twice: a cycle or a shared child");
      }
      seen[first + child] = true;
      const bool leaf = left[first + child] == -1;
      auto& list = leaf ? flat.leaves : flat.nodes;
      list.push_back(first + child);
      const auto index = int32_t(list.size() - 1);
      return leaf ? ~index : index;
    };

    // The tail of `nodes` is the queue.
    size_t next = flat.nodes.size();
    flat.roots.push_back(visit(0));
    for (; next < flat.nodes.size(); ++next) {
      const int64_t node = flat.nodes[next];
      flat.children.push_back(visit(left[node]));
      flat.children.push_back(visit(right[node]));
    }
  }
  return flat;
}

}  // namespace deeptlf
