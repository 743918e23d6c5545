// The two ways in which a thread takes a row down a tree.
//
// The packed walk reads *edges*, which a first kernel makes from the plan. Edge 2 * node + side
// describes that child of the node in 8 bytes, so a level is one load for the row's key, from
// shared memory, and one for the next edge. Gaps are settled as the keys are staged, and moved
// thresholds and forged indices as the edges are packed, so the walk tests for none of them.
//
// The direct walk reads the plan and the row as they are, and needs no preparation.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

// The trees that a thread walks together, so that their loads overlap.
constexpr int kAbreast = 4;

struct alignas(8) Edge {
  static constexpr uint32_t kListed = 1;

  int32_t limit;  // at a categorical node the start of its set, and at a leaf its number
  // From the top: the distance to the node's left edge, the byte at which its slot's keys start,
  // and kListed. It is 0 at a leaf.
  uint32_t word;
};

// The edge into a tree, and the place that its distance is counted from.
struct alignas(16) Root {
  Edge edge;
  uint32_t place;
};

// How a launch divides its work. A tile's keys are [slot][row].
struct Routing {
  int32_t tile;   // rows, a power of two
  int32_t slots;  // those staged: 0 for the direct walk
  int32_t shift;  // where an edge's distance starts
  Root* roots;
  Edge* edges;
};

// Moved nodes compare float32 keys. If the slots hold the bins of float64 values, those keys get
// slots of their own after the others.
DEEPTLF_INLINE int32_t spare_slots(const HardForestParams& p) {
  return p.threshold && p.forest.wide(p.x) ? p.forest.n_slots : 0;
}

struct Test {
  int32_t slot, limit;
  bool listed;
};

__device__ inline Test test_of(const HardForestParams& p, int32_t node) {
  const int32_t test = p.forest.tests[node];
  const bool listed = test < 0 && p.forest.n_set_words;
  const int32_t slot = bounded(listed ? ~test : test, p.forest.n_slots - 1);
  if (p.moved(node)) return {slot + spare_slots(p), key_of(p.threshold[node]) - 1, false};
  return {slot, p.forest.limits(p.x)[node], listed};
}

__device__ inline int32_t key_in(const HardForestParams& p, int32_t index, int64_t row) {
  ForestView forest = p.forest;
  if (index >= forest.n_slots) index -= forest.n_slots, forest.keeps_float64 = false;
  const int32_t slot = forest.slots[index];
  int32_t key;
  fill_slot<1>(forest, slot, forest.group(slot >> 1), p.x, row, &key);
  return key;
}

__device__ inline int32_t walk_directly(const HardForestParams& p, int32_t tree, int64_t row) {
  int32_t link = p.trees.tree(p.forest, tree).root();
  // The count of levels matters only to a forged forest, which may have a cycle.
  for (int32_t level = 0; link >= 0 && level < p.trees.max_depth; ++level) {
    const int32_t node = bounded(link, p.forest.n_nodes - 1);
    const Test test = test_of(p, node);
    const int32_t key = key_in(p, test.slot, row);
    const bool right = test.listed ? p.forest.in_set(test.limit, key) : key > test.limit;
    link = p.trees.links[2ll * node + right];
  }
  return bounded(~link, p.n_leaves() - 1);
}

// A link that does not lead onwards to a node becomes a leaf, so every walk ends within the edges.
__device__ inline Edge edge_to(const HardForestParams& p, const Routing& routing, int32_t link,
                               int64_t place) {
  const int64_t distance = 2ll * link - place;
  if (link < 0 || link >= p.forest.n_nodes || distance <= 0 || distance >> (32 - routing.shift)) {
    return {bounded(~link, p.n_leaves() - 1), 0};
  }
  const Test test = test_of(p, link);
  const uint32_t keys = test.slot * routing.tile * sizeof(int32_t);
  return {test.limit, uint32_t(distance) << routing.shift | keys | test.listed * Edge::kListed};
}

__global__ void __launch_bounds__(kThreads)
    pack_edges(const HardForestParams p, const Routing routing) {
  for (int64_t i = first_item(); i < 2ll * p.forest.n_nodes; i += item_step()) {
    routing.edges[i] = edge_to(p, routing, p.trees.links[i], i);
  }
  for (int64_t i = first_item(); i < p.trees.n_trees; i += item_step()) {
    const int32_t root = p.trees.tree(p.forest, int32_t(i)).root();
    const int64_t place = 2ll * root - 1;
    routing.roots[i] = {edge_to(p, routing, root, place), uint32_t(place)};
  }
}

// A warp takes eight rows and four slots at once, which keeps both the lines that it reads and its
// bank conflicts few.
__device__ inline void stage_keys(const HardForestParams& p, const Routing& routing, int64_t first,
                                  int rows, int32_t* keys) {
  const int across = lesser(routing.tile, 8);
  for (int s = threadIdx.x / across; s < routing.slots; s += kThreads / across) {
    for (int r = threadIdx.x % across; r < rows; r += across) {
      keys[s * routing.tile + r] = key_in(p, s, first + r);
    }
  }
}

// Follows each root to its leaf, for one row of the tile. Lanes are rows, so their keys lie in
// different banks whatever the slots. tools/compile_check.py counts this loop's instructions.
template <bool Categorical>
__device__ void walk_packed(const ForestView& forest, const Routing& routing, const int32_t* keys,
                            uint32_t row, Root (&at)[kAbreast]) {
  const uint32_t slot_mask = (1u << routing.shift) - sizeof(int32_t);
  uint32_t walking;
  do {
    walking = 0;
#pragma unroll
    for (auto& [edge, place] : at) {
      const uint32_t byte = (edge.word & slot_mask) | row * uint32_t(sizeof(int32_t));
      const int32_t key =
          *reinterpret_cast<const int32_t*>(reinterpret_cast<const char*>(keys) + byte);
      const bool listed = Categorical && edge.word & Edge::kListed;
      const uint32_t right = listed ? forest.in_set(edge.limit, key) : key > edge.limit;
      place += (edge.word >> routing.shift) + right;
      read_if(edge.word, routing.edges + place, edge.limit, edge.word);
      walking |= edge.word;
    }
  } while (walking);
}

}  // namespace deeptlf::cuda
