// What is done with the leaves that cpu/routes.h finds. Every path adds a row's leaves to its bias
// one at a time in the order of the trees, so its result does not depend on its batch.
#include "cpu/routes.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int W = kLanes<int32_t>;

double cycles_a_row(const HardForestParams& p) {
  return p.forest.n_slots + p.trees.n_trees * (p.x.rows < 64 ? 20.0 : 2.0 + p.width() / W);
}

// Calls task(router, rows) on each thread's share of the rows.
template <class F>
void share_rows(const HardForestParams& p, const Threads& threads, const F& task) {
  const int64_t parts = lesser(threads_for(threads, p.x.rows * cycles_a_row(p)), p.x.rows);
  const Routes routes(p, p.x.rows / parts);
  parallel(threads, parts, [&](int64_t part) {
    const KeepDenormals keep;
    const Range range = share(p.x.rows, part, parts);
    Router router(routes, range.end - range.begin);
    task(router, range);
  });
}

// Calls body(first row, rows) with each block of `range` in the router.
template <class F>
void each_block(Router& router, Range range, const F& body) {
  for (int64_t row = range.begin; row < range.end; row += router.block) {
    const int64_t rows = lesser(router.block, range.end - row);
    router.load_rows(row, rows);
    body(row, rows);
  }
}

// Calls body(first tree, trees, their leaves as Router::reach gives them) on runs of `trees`.
template <class F>
void each_run(const Router& router, Range trees, const F& body) {
  for (int64_t first = trees.begin; first < trees.end; first += router.run) {
    const int32_t count = int32_t(lesser(router.run, trees.end - first));
    body(int32_t(first), count, router.reach(int32_t(first), count));
  }
}

#ifdef __aarch64__
// add_named for up to 64 floats. Each of their four bytes has a table of its own, so that the names
// index it as they are, and one lookup serves 16 rows.
__attribute__((noinline)) void add_by_bytes(const Bytes* names, const float* values,
                                            int32_t n_values, int64_t rows, float* sums) {
  float padded[64];
  if (n_values < 64) {
    std::fill_n(padded, 64, 0);
    values = static_cast<float*>(memcpy(padded, values, n_values * sizeof(float)));
  }
  uint8x16x4_t a, b, c, d;
  for (int i = 0; i < 4; ++i) {
    uint8x16x4_t bytes = vld4q_u8(reinterpret_cast<const uint8_t*>(values + 16 * i));
    a.val[i] = bytes.val[0], b.val[i] = bytes.val[1];
    c.val[i] = bytes.val[2], d.val[i] = bytes.val[3];
  }
  for (int64_t r = 0; r < rows; r += 4 * W, ++names, sums += 4 * W) {
    const uint8x16_t name = uint8x16_t(*names);
    const uint8x16x2_t low = vtrnq_u8(vqtbl4q_u8(a, name), vqtbl4q_u8(b, name)),
                       high = vtrnq_u8(vqtbl4q_u8(c, name), vqtbl4q_u8(d, name));
    const uint16x8x2_t even = vtrnq_u16(uint16x8_t(low.val[0]), uint16x8_t(high.val[0])),
                       odd = vtrnq_u16(uint16x8_t(low.val[1]), uint16x8_t(high.val[1]));
    const uint16x8_t found[] = {even.val[0], odd.val[0], even.val[1], odd.val[1]};
    DEEPTLF_UNROLL
    for (int j = 0; j < 4; ++j) store(sums + j * W, load(sums + j * W) + Vec<float>(found[j]));
  }
}
#endif

// sums[r] += values[name of row r], with the values in N vectors or, if they need more, in memory.
template <class T, int N = 1>
void add_named(const Bytes* names, const T* values, int32_t n_values, int64_t rows, T* sums) {
  constexpr int L = kLanes<T>;
#ifdef __aarch64__
  if constexpr (sizeof(T) == 4) {
    if (n_values <= 64) return add_by_bytes(names, values, n_values, rows, sums);
  }
#endif
  if constexpr (N * L <= kMostPicked<T>) {
    if (n_values > N * L) return add_named<T, 2 * N>(names, values, n_values, rows, sums);
    Vec<T> table[N];
    DEEPTLF_UNROLL
    for (int i = 0; i < N; ++i) table[i] = load(values + lesser(i * L, n_values), n_values - i * L);
    for (int64_t r = 0; r < rows; r += 4 * W, ++names) {
      DEEPTLF_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (r + j * W >= rows) return;
        const Ints index = Ints(*names) >> 8 * j;
        DEEPTLF_UNROLL
        for (int h = 0; h < W; h += L, sums += L) {
          Vec<int32_t, L> some;
          memcpy(&some, reinterpret_cast<const int32_t*>(&index) + h, sizeof some);
          store(sums, load(sums) + pick<T, N>(table, __builtin_convertvector(some, Vec<IntOf<T>>)));
        }
      }
    }
  } else {
    const uint8_t* name = reinterpret_cast<const uint8_t*>(names);
    for (int64_t r = 0; r < rows; r += 4 * W, name += 4 * W) {
      DEEPTLF_UNROLL
      for (int i = 0; i < 4 * W; i += L, sums += L) {
        Vec<T> found;
        DEEPTLF_UNROLL
        for (int k = 0; k < L; ++k) found[k] = values[name[(i + k) % W * 4 + i / W]];
        store(sums, load(sums) + found);
      }
    }
  }
}

// A leaf is one value. Sums are kept as [output][row], so a tree pays only for its own output.
template <class T>
void sum_values(const HardForestParams& p, Router& router, Range range) {
  const T *leaves = static_cast<const T*>(p.leaves), *bias = static_cast<const T*>(p.bias);
  const int64_t stride = round_up(router.block, 4 * W);
  const Scratch<T> scratch(p.outputs * stride);
  T* sums = scratch.data();
  each_block(router, range, [&](int64_t row, int64_t rows) {
    for (int64_t o = 0; o < p.outputs; ++o) {
      T* sum = sums + o * stride;
      std::fill_n(sum, stride, bias ? bias[o] : 0);
      for (int64_t r = 0; p.bias_stride && r < rows; ++r) sum[r] = bias[(row + r) * p.outputs + o];
    }
    for (int32_t t = 0, count; t < p.trees.n_trees; t += count) {
      count = 1;
      if (router.folds_whole(t)) {
        const TreeSpan tree = p.trees.tree(p.forest, t);
        add_named(router.fold(t), leaves + tree.first_leaf, tree.n_nodes + 1, rows,
                  sums + p.first_output(t) * stride);
        continue;
      }
      if (router.block <= 256) count = int32_t(lesser<int64_t>(router.run, p.trees.n_trees - t));
      const int32_t* leaf = router.reach(t, count);
      if (router.block * p.outputs == 1) {  // the sum of a lone row stays in a register
        T sum = *sums;
        for (int32_t i = 0; i < count; ++i) sum += leaves[leaf[i]];
        *sums = sum;
        continue;
      }
      for (int32_t i = 0; i < count; ++i, leaf += router.block) {
        T* sum = sums + p.first_output(t + i) * stride;
        for (int64_t r = 0; r < rows; ++r) sum[r] += leaves[leaf[r]];
      }
    }
    lanes_to_rows(sums, stride, rows, p.outputs, static_cast<T*>(p.out) + row * p.outputs,
                  p.outputs);
  });
}

// A leaf is a vector. A row's sum stays in a register for a run of trees.
template <class T>
void sum_vectors(const HardForestParams& p, Router& router, Range range) {
  const T *leaves = static_cast<const T*>(p.leaves), *bias = static_cast<const T*>(p.bias);
  const int64_t width = p.outputs, block = router.block;
  each_block(router, range, [&](int64_t row, int64_t rows) {
    each_run(router, {0, p.trees.n_trees}, [&](int32_t first, int32_t count, const int32_t* leaf) {
      for (int64_t c = 0; c < width; c += kLanes<T>) {
        const int64_t left = width - c;
        T* out = static_cast<T*>(p.out) + row * width + c;
        for (int64_t r = 0; r < rows; ++r, out += width) {
          const T* start = first ? out : bias ? bias + (row + r) * p.bias_stride + c : nullptr;
          Vec<T> sum = start ? load(start, left) : Vec<T>{};
          for (int32_t i = 0; i < count; ++i)
            sum += load(leaves + leaf[i * block + r] * width + c, left);
          store(out, sum, left);
        }
      }
    });
  });
}

// Threads divide the trees, so each leaf's gradient is summed in the order of the rows.
template <class T>
void sum_gradients(const HardForestParams& p, const Threads& threads) {
  const int64_t width = p.width(), n_trees = p.trees.n_trees;
  T* out = static_cast<T*>(p.out);
  std::fill_n(out, p.n_leaves() * width, 0);
  const Routes routes(p, p.x.rows);
  parallel_ranges(threads, n_trees, 1, 4.0 * p.x.rows * ceil_div(width, W), [&](Range trees) {
    const KeepDenormals keep;
    Router router(routes, p.x.rows);
    each_block(router, {0, p.x.rows}, [&](int64_t row, int64_t rows) {
      each_run(router, trees, [&](int32_t first, int32_t count, const int32_t* leaf) {
        for (int32_t t = first; t < first + count; ++t, leaf += router.block) {
          const T* grad = static_cast<const T*>(p.grad) + row * p.outputs + p.first_output(t);
          if (width == 1) {
            for (int64_t r = 0; r < rows; ++r) out[leaf[r]] += grad[r * p.outputs];
            continue;
          }
          for (int64_t r = 0; r < rows; ++r, grad += width) {
            T* __restrict sum = out + leaf[r] * width;
            for (int64_t c = 0; c < width; ++c) sum[c] += grad[c];
          }
        }
      });
    });
  });
}

}  // namespace

std::shared_ptr<const void> make_folds(const HardForestParams& p) {
  return std::make_shared<Kept>(Kept{Folds(p), LoneRow(p)});
}

void leaf_index(const HardForestParams& p, const Threads& threads) {
  const int64_t n_trees = p.trees.n_trees;
  share_rows(p, threads, [&](Router& router, Range range) {
    const Scratch<int32_t> first_leaf(n_trees);
    for (int32_t t = 0; t < n_trees; ++t)
      first_leaf.data()[t] = p.trees.tree(p.forest, t).first_leaf;
    each_block(router, range, [&](int64_t row, int64_t rows) {
      each_run(router, {0, n_trees}, [&](int32_t first, int32_t count, const int32_t* leaf) {
        int32_t* out = static_cast<int32_t*>(p.out) + row * n_trees + first;
        lanes_to_rows(leaf, router.block, rows, count, out, n_trees);
        for (int64_t r = 0; r < rows; ++r, out += n_trees) {
          for (int32_t i = 0; i < count; ++i) out[i] -= first_leaf.data()[first + i];
        }
      });
    });
  });
}

void hard_forest(const HardForestParams& p, const Threads& threads) {
  const bool single = p.dtype == Dtype::kFloat32;
  const auto sum = p.width() == 1 ? (single ? sum_values<float> : sum_values<double>)
                                  : (single ? sum_vectors<float> : sum_vectors<double>);
  share_rows(p, threads, [&](Router& router, Range range) { sum(p, router, range); });
}

void hard_forest_backward(const HardForestParams& p, const Threads& threads) {
  p.dtype == Dtype::kFloat32 ? sum_gradients<float>(p, threads) : sum_gradients<double>(p, threads);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
