// Adding up the results of soft trees: across the lanes of a tile, and across threads.
//
// Threads divide the rows, or the trees where parameters outweigh rows. Sums that two threads
// share are kept apart and added in a fixed order, so a thread count always gives the same result.
#pragma once

#include "cpu/gemm.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// Up to here a leaf's gradient is cheaper with rows in the lanes than with outputs in them.
constexpr int64_t kFewOutputs = 3;

struct Division {
  int64_t row_parts, tree_parts;

  Division(int64_t tasks, int64_t tiles, int64_t trees, bool parameters_outweigh_rows)
      : row_parts(lesser(tiles, parameters_outweigh_rows ? tasks / lesser(tasks, trees) : tasks)),
        tree_parts(lesser(tasks / row_parts, trees)) {}

  // Calls body(row part, tree part) for each pair.
  template <class F>
  void run(const Threads& threads, const F& body) const {
    parallel(threads, row_parts * tree_parts, [&](int64_t task) {
      const FlushDenormals flush;
      body(task / tree_parts, task % tree_parts);
    });
  }
};

// `parts` sums of `size` values. Part 0 is the result itself.
template <class T>
class Partials {
 public:
  Partials(void* result, int64_t size, int64_t parts)
      : result_(static_cast<T*>(result)),
        size_(result ? size : 0),
        stride_(round_up(size_, 16)),
        parts_(parts),
        others_((parts - 1) * stride_) {}

  T* operator[](int64_t part) const {
    return part && result_ ? others_.data() + (part - 1) * stride_ : result_;
  }

  void add_up(const Threads& threads) const {
    if (parts_ == 1 || !size_) return;
    parallel_ranges(threads, size_, 16, parts_ * 0.5, [&](Range range) {
      for (int64_t part = 1; part < parts_; ++part) {
        const T* other = (*this)[part];
        for (int64_t i = range.begin; i < range.end; ++i) result_[i] += other[i];
      }
    });
  }

 private:
  T* result_;
  int64_t size_, stride_, parts_;
  Scratch<T> others_;
};

// out[i * stride] (+)= the sum over the first `lanes` of line i, times `factors` if there are any.
template <int64_t Line, class T>
void sum_lines(const T* lines, int64_t count, int64_t lanes, const std::type_identity_t<T>* factors,
               T* out, int64_t stride, bool accumulate) {
  constexpr int W = kLanes<T>;
  for (int64_t i = 0; i < count; i += W) {
    Vec<T> block[W];
    DEEPTLF_UNROLL
    for (int j = 0; j < W; ++j) block[j] = Vec<T>{};
    for (int64_t r = 0; r < lanes; r += W) {
      const Vec<T> factor = factors ? load(factors + r) : splat(T(1));
      DEEPTLF_UNROLL
      for (int j = 0; j < W; ++j) {
        block[j] += load(lines + lesser(i + j, count - 1) * Line + r) * factor;
      }
    }
    const Vec<T> totals = sum_each<T>(block);
    if (stride == 1) {
      store(out + i, accumulate ? totals + load(out + i, count - i) : totals, count - i);
      continue;
    }
    for (int64_t j = 0; j < lesser<int64_t>(W, count - i); ++j) {
      out[(i + j) * stride] = totals[j] + (accumulate ? out[(i + j) * stride] : 0);
    }
  }
}

// The gradient of a tile's outputs, times `scale`: as a line per output with its spare lanes
// cleared, and for many outputs also by rows.
template <class T, int64_t Line>
struct GradTile {
  T* lines;
  int64_t rows, outputs;

  static int64_t size(int64_t outputs) { return Line * (outputs + round_up(outputs, kLanes<T>)); }
  T* by_rows() const { return lines + outputs * Line; }
  int64_t width() const { return round_up(outputs, kLanes<T>); }

  void read(const Matrix& grad, int64_t row, T scale) const {
    rows_to_lanes(grad, row, rows, 0, outputs, lines, Line);
    for (int64_t r = 0; r < Line; r += kLanes<T>) {
      const auto real = lane_numbers<T>() < IntOf<T>(rows - r);
      for (T* at = lines + r; at < by_rows(); at += Line) {
        store(at, real ? load(at) * scale : Vec<T>{});
      }
    }
    if (outputs > kFewOutputs) pad_rows(grad, row, rows, 0, outputs, scale, by_rows(), width());
  }

  // The gradient of `count` leaves, from the line of each one's reach.
  void add_to_leaves(const T* reach, int64_t count, T* out, bool accumulate) const {
    if (outputs > kFewOutputs) {
      return multiply<T>(
          {count, outputs, rows, reach, Line, 1, by_rows(), width(), out, outputs, accumulate});
    }
    for (int64_t o = 0; o < outputs; ++o) {
      sum_lines<Line>(reach, count, rows, lines + o * Line, out + o, outputs, accumulate);
    }
  }
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
