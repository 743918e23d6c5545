// A row to a lane, and a tree at a time, so that trees may have any shape. A tile of rows goes
// down a tree in breadth-first order, leaving each place's reach in a line of the L1 cache. The
// backward pass then comes up again, replacing each reach with the value of its subtree. A block of
// tiles shares a tree's decoded nodes and the vectors in which their gradients gather.
#include <initializer_list>

#include "cpu/sums.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int64_t kTile = greater(32, 4 * kLanes<float>);
constexpr int64_t kBlockBytes = 256 * 1024, kBlockTiles = 1024 / kTile;

template <class T>
struct Sums {
  T *by_row, *threshold, *sharpness, *leaves;  // by_row is the output, or the gradient of x
};

// One thread's share of the rows and trees.
template <class T, bool Backward>
class Worker {
  static constexpr int W = kLanes<T>;
  using Grad = GradTile<T, kTile>;

  // Lines are given by their offsets.
  struct Node {
    int64_t left, right, value, feature;
    int32_t set_start;
    T threshold, sharpness, exponent, missing_gate;
  };

  struct Tile {
    int64_t rows;
    T* values;  // [slot][kTile]; a categorical slot holds its bins' bits
    T* by_row;  // [output or column][kTile]
    Grad grad;
  };

 public:
  Worker(const SoftForestParams& p, const Sums<T>& sums)
      : p_(p),
        sums_(sums),
        by_row_width_(!sums.by_row ? 0
                      : Backward   ? p.x.columns
                                   : p.outputs),
        tile_size_(kTile * (p.forest.n_slots + by_row_width_) + Backward * Grad::size(p.outputs)),
        block_(lesser(kBlockTiles, ceil_div(kBlockBytes, tile_size_ * sizeof(T)))),
        nodes_(p.trees.max_nodes),
        places_((2ll * p.trees.max_nodes + 1) * kTile),
        gates_(Backward * p.trees.max_nodes * kTile),
        gathered_(Backward * (3ll * p.trees.max_nodes + 1) * W),
        tiles_(lesser(block_, ceil_div(p.x.rows, kTile)) * tile_size_) {}

  void run(Range rows, Range trees) const {
    for (int64_t first = rows.begin; first < rows.end; first += block_ * kTile) {
      const int64_t end = lesser(first + block_ * kTile, rows.end);
      auto each_tile = [&](auto act) {
        for (int64_t row = first; row < end; row += kTile) act(tile(row - first, end - row), row);
      };
      each_tile([&](const Tile& t, int64_t row) { read(t, row); });
      for (int64_t index = trees.begin; index < trees.end; ++index) {
        const TreeSpan tree = p_.trees.tree(p_.forest, index);
        decode(tree);
        const int64_t output = p_.first_output(index);
        each_tile([&](const Tile& t, int64_t row) { step(t, tree, output, row > rows.begin); });
        if (Backward) add_gathered(tree, first > rows.begin);
      }
      if (!sums_.by_row) continue;
      each_tile([&](const Tile& t, int64_t row) {
        lanes_to_rows(t.by_row, kTile, t.rows, by_row_width_, sums_.by_row + row * by_row_width_,
                      by_row_width_);
      });
    }
  }

 private:
  Tile tile(int64_t offset, int64_t rows_left) const {
    const int64_t rows = lesser(kTile, rows_left);
    T *values = tiles_.data() + offset / kTile * tile_size_,
      *by_row = values + p_.forest.n_slots * kTile;
    return {rows, values, by_row, {by_row + by_row_width_ * kTile, rows, p_.outputs}};
  }

  void read(const Tile& t, int64_t row) const {
    const KeepDenormals keep;
    const ForestView forest = p_.forest;
    const Matrix x = p_.x;
    for (int32_t s = 0; s < forest.n_slots; ++s) {
      const Group group = forest.group(forest.slots[s] >> 1);
      T* line = t.values + s * kTile;
      if (group.categorical()) {
        int32_t bins[kTile];
        find_bins<kTile>(forest, group, x, row, bins);
        for (int r = 0; r < kTile; ++r) line[r] = bit_cast<T>(IntOf<T>(bins[r]));
        continue;
      }
      for (int r = 0; r < kTile; ++r) {
        line[r] = soft_value<T>(forest, group, x, lesser(row + r, x.rows - 1));
      }
    }
    memset(t.by_row, 0, by_row_width_ * kTile * sizeof(T));
    if (Backward) t.grad.read(p_.grad, row, 1);
  }

  void decode(const TreeSpan& tree) const {
    const ForestView forest = p_.forest;
    for (int32_t i = 0; i < tree.n_nodes; ++i) {
      const SoftNode node = p_.trees.node(forest, tree, i);
      const T sharpness = static_cast<const T*>(p_.sharpness)[tree.first_node + i];
      nodes_.data()[i] = {node.left * kTile,
                          node.right * kTile,
                          node.slot * kTile,
                          Backward ? forest.group(forest.slots[node.slot] >> 1).feature * kTile : 0,
                          node.set_start,
                          within_range(static_cast<const T*>(p_.threshold)[tree.first_node + i]),
                          sharpness,
                          within_range<T>(sharpness, 4) * kMinusLog2E<T>,
                          T(node.missing_right)};
    }
    if (Backward) memset(gathered_.data(), 0, (3ll * tree.n_nodes + 1) * W * sizeof(T));
    for (int64_t i = 0; !Backward && p_.width() == 1 && i <= tree.n_nodes; ++i) {
      const Vec<T> value = splat(static_cast<const T*>(p_.leaves)[tree.first_leaf + i]);
      for (int r = 0; r < kTile; r += W)
        store(places_.data() + (tree.n_nodes + i) * kTile + r, value);
    }
  }

  __attribute__((noinline)) Vec<T> listed_gate(int32_t set_start, const T* bins) const {
    Vec<T> gate;
    for (int i = 0; i < W; ++i) gate[i] = p_.forest.in_set(set_start, bit_cast<IntOf<T>>(bins[i]));
    return gate;
  }

  // Calls use(lane, gate) for each vector of a node's rows. `Lanes` is less than kTile for a short
  // tile.
  template <int Lanes, class F>
  DEEPTLF_INLINE void each_gate(const Node& node, const T* values, F use) const {
    values += node.value;
    if (node.set_start >= 0) [[unlikely]] {
      for (int r = 0; r < Lanes; r += W) use(r, listed_gate(node.set_start, values + r));
      return;
    }
    Vec<T> gates[Lanes / W];
    DEEPTLF_UNROLL
    for (int r = 0; r < Lanes; r += W) {
      const Vec<T> value = load(values + r);
      const Vec<T> soft = share_of_one<T>(node.exponent * (value - node.threshold));
      gates[r / W] = value == value ? soft : splat(node.missing_gate);
    }
    DEEPTLF_UNROLL
    for (int r = 0; r < Lanes; r += W) use(r, gates[r / W]);
  }

  template <int Lanes>
  void descend(const T* values, int64_t n_nodes) const {
    T *places = places_.data(), *gates = gates_.data();
    const Node* nodes = nodes_.data();
    for (int r = 0; r < Lanes; r += W) store(places + r, splat(T(1)));
    for (int64_t i = 0; i < n_nodes; ++i) {
      const Node node = nodes[i];
      each_gate<Lanes>(node, values, [&](int r, Vec<T> gate) DEEPTLF_INLINE_LAMBDA {
        const Vec<T> reach = load(places + i * kTile + r);
        store(places + node.right + r, reach * gate);
        store(places + node.left + r, reach - reach * gate);
        if (Backward) store(gates + i * kTile + r, gate);
      });
    }
  }

  // The forward pass of a tree with one output needs no reach: values are blended on the way up.
  template <int Lanes>
  void blend(const T* values, int64_t n_nodes, T* out) const {
    T* places = places_.data();
    const Node* nodes = nodes_.data();
    for (int64_t i = n_nodes - 1; i >= 0; --i) {
      const Node node = nodes[i];
      each_gate<Lanes>(node, values, [&](int r, Vec<T> gate) DEEPTLF_INLINE_LAMBDA {
        const Vec<T> left = load(places + node.left + r), right = load(places + node.right + r);
        store(places + i * kTile + r, gate * right + (left - gate * left));
      });
    }
    for (int r = 0; r < Lanes; r += W) store(out + r, load(out + r) + load(places + r));
  }

  // With one output, gathers each leaf's gradient and replaces its reach with its value.
  template <int Lanes>
  void turn(const T* values, const T* grad, int64_t n_nodes) const {
    T *leaf = places_.data() + n_nodes * kTile, *sum = gathered_.data() + 2 * n_nodes * W;
    Vec<T> grads[Lanes / W];
    for (int r = 0; r < Lanes; r += W) grads[r / W] = load(grad + r);
    for (int64_t i = 0; i <= n_nodes; ++i, leaf += kTile, sum += W) {
      const T value = values[i];
      Vec<T> total = load(sum);
      DEEPTLF_UNROLL
      for (int r = 0; r < Lanes; r += W) {
        total += load(leaf + r) * grads[r / W];
        store(leaf + r, value * grads[r / W]);
      }
      store(sum, total);
    }
  }

  // As `fold` in soft_tree.h: a gate's derivative is its reach times its subtrees' difference.
  template <int Lanes, bool NeedX>
  void ascend(const Tile t, int64_t n_nodes) const {
    T *places = places_.data(), *gathered = gathered_.data();
    const T* gates = gates_.data();
    const Node* nodes = nodes_.data();
    for (int64_t i = n_nodes - 1; i >= 0; --i) {
      const Node node = nodes[i];
      T *shift = gathered + i * W, *stretch = shift + n_nodes * W;
      Vec<T> by_shift = load(shift), by_stretch = load(stretch);
      DEEPTLF_UNROLL
      for (int r = 0; r < Lanes; r += W) {
        const Vec<T> gate = load(gates + i * kTile + r), reach = load(places + i * kTile + r);
        const Vec<T> left = load(places + node.left + r);
        const Vec<T> gain = gate * (load(places + node.right + r) - left);
        store(places + i * kTile + r, left + gain);
        if (node.set_start >= 0) continue;
        const Vec<T> value = load(t.values + node.value + r), logit = (reach - reach * gate) * gain;
        const auto present = value == value;
        by_stretch = present ? by_stretch + logit * (value - node.threshold) : by_stretch;
        const Vec<T> by_value = present ? logit * node.sharpness : Vec<T>{};
        by_shift -= by_value;
        if (NeedX) store(t.by_row + node.feature + r, load(t.by_row + node.feature + r) + by_value);
      }
      store(shift, by_shift);
      store(stretch, by_stretch);
    }
  }

  void step(const Tile& t, const TreeSpan& tree, int64_t output, bool more_rows) const {
    if (t.rows <= W) return step<W>(t, tree, output, more_rows);
    if (t.rows <= kTile / 2) return step<kTile / 2>(t, tree, output, more_rows);
    step<kTile>(t, tree, output, more_rows);
  }

  template <int Lanes>
  void step(const Tile& t, const TreeSpan& tree, int64_t output, bool more_rows) const {
    const int64_t P = p_.width(), L = tree.n_nodes + 1, leaf = tree.first_leaf;
    const T* values = static_cast<const T*>(p_.leaves) + leaf * P;
    T* leaves = places_.data() + tree.n_nodes * kTile;
    if constexpr (!Backward) {
      T* out = t.by_row + output * kTile;
      if (P == 1) return blend<Lanes>(t.values, tree.n_nodes, out);
      descend<Lanes>(t.values, tree.n_nodes);
      return multiply<T>({P, Lanes, L, values, 1, P, leaves, kTile, out, kTile, true});
    }
    descend<Lanes>(t.values, tree.n_nodes);
    if (P == 1) {
      turn<Lanes>(values, t.grad.lines + output * kTile, tree.n_nodes);
    } else {
      t.grad.add_to_leaves(leaves, L, sums_.leaves + leaf * P, more_rows);
      multiply<T>({L, Lanes, P, values, P, 1, t.grad.lines, kTile, leaves, kTile, false});
    }
    sums_.by_row ? ascend<Lanes, true>(t, tree.n_nodes) : ascend<Lanes, false>(t, tree.n_nodes);
  }

  void add_gathered(const TreeSpan& tree, bool more_rows) const {
    const T* lines = gathered_.data();
    for (T* out : {sums_.threshold, sums_.sharpness}) {
      sum_lines<W>(lines, tree.n_nodes, W, nullptr, out + tree.first_node, 1, more_rows);
      lines += int64_t(tree.n_nodes) * W;
    }
    if (p_.width() > 1) return;
    sum_lines<W>(lines, tree.n_nodes + 1, W, nullptr, sums_.leaves + tree.first_leaf, 1, more_rows);
  }

  const SoftForestParams p_;
  const Sums<T> sums_;
  const int64_t by_row_width_, tile_size_, block_;
  const Scratch<Node> nodes_;
  const Scratch<T> places_, gates_, gathered_, tiles_;
};

template <class T, bool Backward>
void run(const SoftForestParams& p, const Threads& threads) {
  const int64_t rows = p.x.rows, nodes = p.forest.n_nodes, trees = p.trees.n_trees;
  const int64_t values = (nodes + trees) * p.width(), width = Backward ? p.x.columns : p.outputs;
  const double cycles = (values + 20.0 * nodes) * (1 + Backward) * ceil_div(rows, kLanes<T>);
  const Division parts(threads_for(threads, cycles), ceil_div(rows, kTile), trees,
                       2 * rows * (p.x.columns + p.outputs) < 2 * nodes + values);

  const Partials<T> outs(p.out, rows * width, parts.tree_parts),
      threshold(p.grad_threshold, nodes, parts.row_parts),
      sharpness(p.grad_sharpness, nodes, parts.row_parts),
      leaves(p.grad_leaves, values, parts.row_parts);
  parts.run(threads, [&](int64_t r, int64_t t) {
    Worker<T, Backward>(p, {outs[t], threshold[r], sharpness[r], leaves[r]})
        .run(share(rows, r, parts.row_parts, kTile), share(trees, t, parts.tree_parts));
  });
  for (const Partials<T>* sum : {&outs, &threshold, &sharpness, &leaves}) sum->add_up(threads);
}

}  // namespace

void soft_forest(const SoftForestParams& p, const Threads& threads) {
  p.dtype == Dtype::kFloat64 ? run<double, false>(p, threads) : run<float, false>(p, threads);
}

void soft_forest_backward(const SoftForestParams& p, const Threads& threads) {
  p.dtype == Dtype::kFloat64 ? run<double, true>(p, threads) : run<float, true>(p, threads);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
