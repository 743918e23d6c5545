// A row to a lane. One step takes a tile of 64 rows through a bunch of trees whose gates and leaf
// weights fit in the L1 cache; the backward pass recomputes them, unless the gates were kept. A
// block of tiles shares each bunch's parameters while they are in cache.
#include <initializer_list>

#include "cpu/soft_tree.h"
#include "cpu/sums.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int64_t kTile = NeuroTreeParams::kTile;
constexpr int64_t kBunchLeaves = 64;
constexpr int64_t kBlockBytes = 384 * 1024;
// Up to this many features, the sigmoid's factor is cheaper on the weights than on the logits.
constexpr int64_t kMostScaled = 40;

// One tree on one vector of rows. Gates and leaves are each a line of kTile values. With a `Single`
// output a leaf's value is one number, which needs no line and no product.
template <class T, bool Oblivious, bool Backward, bool Single>
struct Tree {
  T *gates, *logit_grads, *leaves;  // a full tree's gradients may replace its gates
  const T* values;                  // a vector of each

  static int64_t line(int64_t node, int level) { return (Oblivious ? level : node - 1) * kTile; }

  DEEPTLF_INLINE Vec<T> gate(int64_t node, int level) const {
    return load(gates + line(node, level));
  }

  DEEPTLF_INLINE Vec<T> leaf(int64_t index, Vec<T> reach) const {
    T* at = leaves + index * kTile;
    const Vec<T> value = Single ? load(values + index * kLanes<T>) : Backward ? load(at) : reach;
    if (Backward || !Single) store(at, reach);
    return value;
  }

  DEEPTLF_INLINE void gradient(int64_t node, int level, Vec<T>, Vec<T> grad) const {
    if (!Backward) return;
    T* at = logit_grads + line(node, level);
    store(at, Oblivious ? load(at) + grad : grad);
  }
};

template <class T>
struct Sums {
  T *by_row, *weight, *bias, *leaves;  // by_row is the output, or the gradient of x
};

// One thread's share of the rows and trees.
template <class T, bool Backward>
class Worker {
  static constexpr int W = kLanes<T>;
  // An odd number of cache lines, so that a column of a tile spreads over all sets of the cache.
  static constexpr int64_t kStride = kTile + 64 / sizeof(T);
  using Grad = GradTile<T, kTile>;

  struct Tile {
    int64_t rows, lanes;
    T *x, *by_row;  // [feature or output][kStride]
    T* x_rows;      // row-major and padded
    Grad grad;
  };

 public:
  Worker(const NeuroTreeParams& p, const Sums<T>& sums)
      : p_(p),
        sums_(sums),
        features_(p.x.columns),
        leaves_(1 << p.depth),
        oblivious_(p.gates != leaves_ - 1),
        scales_(features_ <= kMostScaled && !(Backward && p.kept)),
        bunch_(greater<int64_t>(1, kBunchLeaves / leaves_)),
        by_row_width_(Backward ? features_ : p.outputs),
        tile_size_(kStride * (features_ + by_row_width_) +
                   Backward * (kTile * padded(features_) + Grad::size(p.outputs))),
        block_(lesser<int64_t>(8, ceil_div(kBlockBytes, tile_size_ * sizeof(T)))),
        gates_(bunch_ * p.gates * kTile * (oblivious_ ? 2 : 1)),
        reach_(bunch_ * leaves_ * kTile),
        scaled_(scales_ * bunch_ * p.gates * (features_ + 1)),
        values_(bunch_ * leaves_ * W),
        tiles_(lesser(block_, ceil_div(p.x.rows, kTile)) * tile_size_) {}

  void run(Range rows, Range trees) {
    for (int64_t first = rows.begin; first < rows.end; first += block_ * kTile) {
      const int64_t end = lesser(first + block_ * kTile, rows.end);
      auto each_tile = [&](auto act) {
        for (int64_t row = first; row < end; row += kTile) act(tile(row - first, end - row), row);
      };
      each_tile([&](const Tile& t, int64_t row) { read(t, row); });
      for (int64_t tree = trees.begin; tree < trees.end; tree += bunch_) {
        const int64_t count = lesser(bunch_, trees.end - tree);
        prepare(tree, count);
        each_tile([&](const Tile& t, int64_t row) {
          step(t, row, tree, count, row > rows.begin, tree > trees.begin);
        });
      }
      if (sums_.by_row) each_tile([&](const Tile& t, int64_t row) { write(t, row); });
    }
  }

 private:
  static int64_t padded(int64_t n) { return round_up(n, W); }

  Tile tile(int64_t offset, int64_t rows_left) const {
    Tile t{lesser(kTile, rows_left), padded(lesser(kTile, rows_left))};
    t.x = tiles_.data() + offset / kTile * tile_size_;
    t.by_row = t.x + features_ * kStride;
    if (Backward) {
      t.x_rows = t.by_row + by_row_width_ * kStride;
      t.grad = {t.x_rows + padded(features_) * kTile, t.rows, p_.outputs};
    }
    return t;
  }

  void read(const Tile& t, int64_t row) const {
    rows_to_lanes(p_.x, row, t.rows, 0, features_, t.x, kStride);
    if (!Backward) return;
    t.grad.read(p_.grad, row, T(1) / p_.trees);
    pad_rows(p_.x, row, t.rows, 0, features_, T(1), t.x_rows, padded(features_));
  }

  void write(const Tile& t, int64_t row) const {
    for (int64_t r = 0; !Backward && r < t.lanes; r += W) {
      for (T* at = t.by_row + r; at < t.by_row + p_.outputs * kStride; at += kStride) {
        store(at, load(at) * (T(1) / p_.trees));
      }
    }
    lanes_to_rows(t.by_row, kStride, t.rows, by_row_width_, sums_.by_row + row * by_row_width_,
                  by_row_width_);
  }

  // What a block's tiles share: gates whose logits are powers of two, and single leaves as vectors.
  void prepare(int64_t tree, int64_t trees) const {
    auto scale = [](const void* from, int64_t first, int64_t n, T* __restrict to) {
      for (int64_t i = 0; i < n; ++i)
        to[i] = static_cast<const T*>(from)[first + i] * kMinusLog2E<T>;
    };
    if (scales_) {
      const int64_t gate = tree * p_.gates, G = trees * p_.gates;
      scale(p_.weight, gate * features_, G * features_, scaled_.data());
      scale(p_.bias, gate, G, scaled_.data() + G * features_);
    }
    const T* values = static_cast<const T*>(p_.leaves) + tree * leaves_;
    T* vectors = values_.data();
    for (int64_t i = 0, n = p_.outputs == 1 ? trees * leaves_ : 0; i < n; ++i) {
      store(vectors + i * W, splat(values[i]));
    }
  }

  template <bool Oblivious, bool Single>
  __attribute__((noinline)) void walk(const Tile t, int64_t trees, T* gates, T* logit_grads) const {
    const int64_t depth = p_.depth, gate_stride = p_.gates * kTile, leaves = leaves_;
    T *reach = reach_.data(), *values = values_.data();
    for (int64_t i = 0; i < trees; ++i) {
      for (int64_t r = 0; r < t.lanes; r += W) {
        const int64_t gate = i * gate_stride + r;
        const Tree<T, Oblivious, Backward, Single> tree{gates + gate, logit_grads + gate,
                                                        reach + i * leaves * kTile + r,
                                                        values + i * leaves * W};
        if constexpr (Backward) {
          fold(tree, depth, Single ? load(t.grad.lines + r) : splat(T(1)));
        } else if constexpr (Single) {
          store(t.by_row + r, load(t.by_row + r) + fold(tree, depth, Vec<T>{}));
        } else {
          descend(tree, depth, splat(T(1)));
        }
      }
    }
  }

  void step(const Tile& t, int64_t row, int64_t tree, int64_t trees, bool more_rows,
            bool more_trees) const {
    const int64_t F = features_, P = p_.outputs, G = trees * p_.gates, L = trees * leaves_;
    const int64_t gate = tree * p_.gates, leaf = tree * leaves_, lanes = t.lanes;
    const T* weight = static_cast<const T*>(p_.weight) + gate * F;
    const T* values = static_cast<const T*>(p_.leaves) + leaf * P;
    T *logits = gates_.data(), *reach = reach_.data(), *kept = static_cast<T*>(p_.kept);
    T* gates = kept ? kept + row * p_.trees * p_.gates + gate * kTile : logits;
    T* grads = Backward && oblivious_ ? logits + G * kTile : logits;

    if (!Backward || !kept) {
      const T* own = scales_ ? scaled_.data() : weight;
      const T* bias = scales_ ? own + G * F : static_cast<const T*>(p_.bias) + gate;
      multiply<T>({G, lanes, F, own, F, 1, t.x, kStride, logits, kTile, false, bias});
      const int64_t run = lanes == kTile ? G * kTile : lanes;
      for (int64_t at = 0; at < G * kTile; at += greater(run, kTile)) {
        scales_ ? open_gates<true>(logits + at, run, gates + at)
                : open_gates<false>(logits + at, run, gates + at);
      }
    }
    if (Backward && oblivious_) memset(grads, 0, G * kTile * sizeof(T));
    auto walk_all = [&]<bool Single>() {
      oblivious_ ? walk<true, Single>(t, trees, gates, grads)
                 : walk<false, Single>(t, trees, gates, grads);
    };
    if (P == 1) {
      if (!Backward && !more_trees) memset(t.by_row, 0, kTile * sizeof(T));
      walk_all.template operator()<true>();
      if (!Backward) return;
      sum_lines<kTile>(reach, L, lanes, nullptr, sums_.leaves + leaf, 1, more_rows);
    } else if (Backward) {
      multiply<T>({L, lanes, P, values, P, 1, t.grad.lines, kTile, reach, kTile, false});
      walk_all.template operator()<false>();
      t.grad.add_to_leaves(reach, L, sums_.leaves + leaf * P, more_rows);
    } else {
      walk_all.template operator()<false>();
      return multiply<T>({P, lanes, L, values, 1, P, reach, kTile, t.by_row, kStride, more_trees});
    }

    sum_lines<kTile>(grads, G, lanes, nullptr, sums_.bias + gate, 1, more_rows);
    multiply<T>({G, F, t.rows, grads, kTile, 1, t.x_rows, padded(F), sums_.weight + gate * F, F,
                 more_rows});
    if (sums_.by_row) {
      multiply<T>({F, lanes, G, weight, 1, F, grads, kTile, t.by_row, kStride, more_trees});
    }
  }

  const NeuroTreeParams p_;
  const Sums<T> sums_;
  const int64_t features_, leaves_;
  const bool oblivious_, scales_;
  const int64_t bunch_, by_row_width_, tile_size_, block_;
  const Scratch<T> gates_, reach_, scaled_, values_, tiles_;
};

template <class T, bool Backward>
void run(const NeuroTreeParams& p, const Threads& threads) {
  const int64_t rows = p.x.rows, gates = p.trees * p.gates;
  const int64_t weights = gates * p.x.columns, values = (p.trees << p.depth) * p.outputs;
  const int64_t by_row = rows * (Backward ? p.x.columns : p.outputs);

  const double cycles = (weights + values + 40.0 * gates) * ceil_div(rows, kLanes<T>);
  const Division parts(threads_for(threads, Backward ? cycles : cycles / 2), ceil_div(rows, kTile),
                       p.trees, 2 * rows * (p.x.columns + p.outputs) < weights + values);

  const Partials<T> outs(p.out, by_row, parts.tree_parts),
      weight(p.grad_weight, weights, parts.row_parts), bias(p.grad_bias, gates, parts.row_parts),
      leaves(p.grad_leaves, values, parts.row_parts);
  parts.run(threads, [&](int64_t r, int64_t t) {
    Worker<T, Backward>(p, {outs[t], weight[r], bias[r], leaves[r]})
        .run(share(rows, r, parts.row_parts, p.kept ? kTile : kLanes<T>),
             share(p.trees, t, parts.tree_parts));
  });
  for (const Partials<T>* sum : {&outs, &weight, &bias, &leaves}) sum->add_up(threads);
}

}  // namespace

void neurotree(const NeuroTreeParams& p, const Threads& threads) {
  p.x.dtype == Dtype::kFloat64 ? run<double, false>(p, threads) : run<float, false>(p, threads);
}

void neurotree_backward(const NeuroTreeParams& p, const Threads& threads) {
  p.x.dtype == Dtype::kFloat64 ? run<double, true>(p, threads) : run<float, true>(p, threads);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
