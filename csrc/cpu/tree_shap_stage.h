// What the two methods of tree_shap share: a tree in depth-first order, masks of rows, and a stage.
#pragma once

#include <unordered_map>
#include <vector>

#include "core/tree_shap.h"
#include "cpu/keys.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA::shap {

// A tile has this many vectors of rows, and a line is one value for each of its rows.
constexpr int kVectors = kVectorBytes == 64 ? 4 : 8;
template <class T>
constexpr int kTile = kVectors * kLanes<T>;

template <class T>
using Words = Vec<IntOf<T>>;

#ifdef __AVX512F__
template <class T>
using Mask = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;

template <class T>
DEEPTLF_INLINE Mask<T> above(const int32_t* keys, int32_t limit) {
  if constexpr (sizeof(T) == 4) {
    return _mm512_cmplt_epi32_mask(_mm512_set1_epi32(limit), _mm512_loadu_si512(keys));
  } else {
    return _mm256_cmplt_epi32_mask(_mm256_set1_epi32(limit), _mm256_loadu_epi32(keys));
  }
}

template <class T, class V>
DEEPTLF_INLINE V select(Mask<T> mask, V yes, V no) {
  if constexpr (sizeof(T) == 4) {
    return V(_mm512_mask_mov_ps(__m512(no), mask, __m512(yes)));
  } else {
    return V(_mm512_mask_mov_pd(__m512d(no), mask, __m512d(yes)));
  }
}

// sum + a * b where the mask is set, and else sum.
template <class T>
DEEPTLF_INLINE Vec<T> add_where(Mask<T> mask, Vec<T> sum, Vec<T> a, Vec<T> b) {
  if constexpr (sizeof(T) == 4) {
    return _mm512_mask3_fmadd_ps(a, b, sum, mask);
  } else {
    return _mm512_mask3_fmadd_pd(a, b, sum, mask);
  }
}

template <class T>
DEEPTLF_INLINE Vec<T> add_where(Mask<T> mask, Vec<T> sum, Vec<T> a) {
  if constexpr (sizeof(T) == 4) {
    return _mm512_mask_add_ps(sum, mask, sum, a);
  } else {
    return _mm512_mask_add_pd(sum, mask, sum, a);
  }
}
#else
template <class T>
using Mask = Words<T>;

template <class T>
DEEPTLF_INLINE Mask<T> above(const int32_t* keys, int32_t limit) {
  using Keys = typename VectorOf<int32_t, kLanes<T>>::unaligned;
  return __builtin_convertvector(*reinterpret_cast<const Keys*>(keys) > limit, Mask<T>);
}

template <class T, class V>
DEEPTLF_INLINE V select(Mask<T> mask, V yes, V no) {
  return V(Mask<T>(no) ^ (mask & (Mask<T>(yes) ^ Mask<T>(no))));
}

template <class T>
DEEPTLF_INLINE Vec<T> add_where(Mask<T> mask, Vec<T> sum, Vec<T> a, Vec<T> b) {
  return sum + a * Vec<T>(mask & Mask<T>(b));
}

template <class T>
DEEPTLF_INLINE Vec<T> add_where(Mask<T> mask, Vec<T> sum, Vec<T> a) {
  return sum + Vec<T>(mask & Mask<T>(a));
}
#endif

struct Test {
  int32_t slot;      // ~slot at a categorical node
  int32_t limit[2];  // for keys and for bins, as in ForestView::tests
};

// A node or a leaf. Its left child follows it.
struct Visit {
  int32_t level, parent, right;  // `right` is 0 at a leaf
  int32_t leaf;                  // its number in the forest
  int32_t player;
  int32_t earlier;  // the last visit on the path, itself included, whose parent has this player
  int32_t players;  // how many distinct ones its ancestors have
  Test test;
};

// Lists trees depth first. Whatever the links say, no node is visited twice.
class TreeReader {
 public:
  explicit TreeReader(const TreeShapParams& p) : p_(p), latest_(p.players, kNone) {}
  static constexpr int32_t kNone = -1;

  const std::vector<Visit>& read(int32_t index) {
    const TreeSpan tree = p_.trees.tree(p_.forest, index);
    const int64_t stride = 32ll * p_.forest.n_words();
    visits_.clear();
    seen_.assign(tree.n_nodes, false);
    int32_t place = 0, parent = kNone;
    for (;;) {
      const int32_t at = int32_t(visits_.size());
      Visit visit{.parent = parent};
      if (parent != kNone) {
        const Visit& above = visits_[parent];
        visit.level = above.level + 1, visit.players = above.players + (above.earlier == kNone);
        latest_[above.player] = at;
      }
      if (place < tree.n_nodes && !seen_[place]) {
        seen_[place] = true;
        const SoftNode node = p_.trees.node(p_.forest, tree, place);
        const int32_t* limits = p_.forest.tests + stride + tree.first_node + place;
        visit.player = p_.player_of(node.slot), visit.earlier = latest_[visit.player];
        visit.test = {node.set_start < 0 ? node.slot : ~node.slot, {limits[0], limits[stride]}};
        visit.leaf = node.right;  // kept here until the left side is done
        visits_.push_back(visit);
        place = node.left, parent = at;
        continue;
      }
      visit.leaf = tree.first_leaf + greater(place - tree.n_nodes, 0);
      visits_.push_back(visit);
      for (; parent != kNone && visits_[parent].right; parent = visits_[parent].parent) {
        latest_[visits_[parent].player] = visits_[parent].earlier;
      }
      if (parent == kNone) return visits_;
      visits_[parent].right = at + 1, place = visits_[parent].leaf;
    }
  }

 private:
  const TreeShapParams& p_;
  std::vector<Visit> visits_;
  std::vector<int32_t> latest_;  // for each player, what `earlier` would be
  std::vector<char> seen_;
};

// A run of trees that is small enough to stay in the L2 cache while tiles of rows pass through it.
// It has its own slots, and its own sums, called cells, which are then added to the result.
struct Stage {
  static constexpr int64_t kBytes = 512 << 10;

  std::vector<int32_t> slots;
  std::vector<int64_t> cells;  // the place of each in a row of the result
  std::vector<double> means;   // what its trees add to each output's bias
  int32_t levels = 1;          // the most visits on a path
  double cycles = 0;           // for a row, roughly
  double done = 0;             // the share of the trees that is finished after it

  // Turns the tests' slots from the forest's numbers into its own, which are in the same order.
  template <class Item>
  void take_slots(const ForestView& forest, std::vector<Item>& items) {
    auto index = [](const Test& test) { return test.slot < 0 ? ~test.slot : test.slot; };
    std::vector<int32_t> number(forest.n_slots);
    for (const Item& item : items) number[index(item.test)] = 1;
    for (int32_t s = 0; s < forest.n_slots; ++s) {
      if (!number[s]) continue;
      number[s] = int32_t(slots.size());
      slots.push_back(forest.slots[s]);
    }
    for (Item& item : items) {
      item.test.slot = item.test.slot < 0 ? ~number[~item.test.slot] : number[item.test.slot];
    }
  }
};

class CellNumbers {
 public:
  explicit CellNumbers(Stage& stage) : cells_(stage.cells) {}

  int32_t operator()(int64_t place) {
    const auto [found, added] = numbers_.try_emplace(place, int32_t(cells_.size()));
    if (added) cells_.push_back(place);
    return found->second;
  }

 private:
  std::vector<int64_t>& cells_;
  std::unordered_map<int64_t, int32_t> numbers_;
};

// The keys of a tile of rows, for one stage.
template <class T>
class TileKeys {
  static constexpr int kStride = kTile<T>;

 public:
  int vectors = 0;

  TileKeys(const ForestView& forest, const Stage& stage, const Matrix& x)
      : forest_(forest), x_(x), wide_(forest.wide(x)), keys_(stage.slots.size() * kStride) {
    forest_.slots = stage.slots.data(), forest_.n_slots = int32_t(stage.slots.size());
  }

  void fill(int64_t row, int64_t rows) {
    const KeepDenormals keep;
    fill_slots<kStride>(forest_, x_, row, rows, keys_.data(), kStride);
    vectors = int(ceil_div(rows, kLanes<T>));
  }

  struct Comparison {
    const int32_t* keys;
    int32_t limit;

    DEEPTLF_INLINE Mask<T> goes_right(int v) const { return above<T>(keys + v * kLanes<T>, limit); }
  };

  // It holds until the next call.
  DEEPTLF_INLINE Comparison comparison(const Test& test) {
    if (test.slot >= 0) return {keys_.data() + int64_t(test.slot) * kStride, test.limit[wide_]};
    look_up(test);
    return {sides_, -1};
  }

 private:
  __attribute__((noinline)) void look_up(const Test& test) {
    const int32_t* bins = keys_.data() + int64_t(~test.slot) * kStride;
    for (int r = 0; r < vectors * kLanes<T>; r += kLanes<int32_t>) {
      store(sides_ + r, ~in_set(forest_, test.limit[0], load(bins + r)));
    }
  }

  ForestView forest_;
  const Matrix x_;
  const bool wide_;
  const Scratch<int32_t> keys_;
  alignas(64) int32_t sides_[kStride];  // -1 for the rows that go left
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA::shap
