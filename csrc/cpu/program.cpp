// Runs a prepared model (core/program.h). A block of rows goes through every step while its buffers
// stay in the L2 cache. Threads divide the rows, so no sum is shared.
#include <algorithm>

#include "cpu/layers.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

// A block of very long rows has fewer of them than its pass asks for.
constexpr int64_t kBlockBytes = 4 << 20;
constexpr Threads kThisThread{1, nullptr};

// Calls body(row, value) down a column of x.
template <class F>
DEEPTLF_INLINE void each_cell(const Matrix x, int64_t column, const F& body) {
  for (int64_t r = 0; r < x.rows; ++r) body(r, x.read<double>(r, column));
}

template <class T>
void scores(const Step& step, const Matrix& x, Rows<T> out) {
  const KeepDenormals keep;
  const int64_t n = step.size;
  for (int64_t j = 0; j < out.width; ++j) {
    const double *knots = static_cast<const double*>(step.bias) + j * n,
                 *score = static_cast<const double*>(step.weight) + j * n;
    each_cell(x, step.index[j], [&](int64_t r, double value) {
      int64_t low = 0;  // the last knot below the value, short of the very last; or else 0
      for (int64_t length = n - 1; length > 1; length -= length / 2) {
        low += length / 2 & -int64_t(knots[low + length / 2] < value);
      }
      const double span = knots[low + 1] - knots[low];
      const double share = greater(lesser((value - knots[low]) / (span > 0 ? span : 1), 1.0), 0.0);
      out[r][j] = value == value ? T(score[low] + share * (score[low + 1] - score[low])) : 0;
    });
  }
}

template <class T>
void flags(const Step& step, const Matrix& x, Rows<T> out) {
  const KeepDenormals keep;
  for (int64_t j = 0; j < out.width; ++j) {
    const T for_gap = static_cast<const T*>(step.bias)[j];
    const double code = step.index[2 * j + 1] < 0 ? __builtin_nan("") : step.index[2 * j + 1];
    each_cell(x, step.index[2 * j], [&](int64_t r, double value) {
      out[r][j] = value == value ? T(value == code) : for_gap;
    });
  }
}

template <class T>
void look_up(const Step& step, const Matrix& x, Rows<T> out) {
  const KeepDenormals keep;
  const int64_t size = step.size;
  for (int64_t j = 0; j * size < out.width; ++j) {
    const int32_t* column = step.index + 3 * j;
    each_cell(x, column[0], [&](int64_t r, double value) {
      const int64_t code = value >= 0 && value < column[1] ? int64_t(value) : -1;
      const T* from = static_cast<const T*>(step.weight) + (column[2] + code) * size;
      for (int64_t i = 0; i < size; i += kLanes<T>) {
        store(out[r] + j * size + i, load(from + i, size - i), size - i);
      }
    });
  }
}

template <class T>
void add_hard_forest(const Step& step, const Matrix& x, Rows<T> out) {
  const Scratch<T> sums(out.count * out.width);
  hard_forest({.x = x,
               .forest = step.forest,
               .trees = step.trees,
               .dtype = out.matrix().dtype,
               .outputs = out.width,
               .leaves = step.weight,
               .tree_output = step.index,
               .out = sums.data()},
              kThisThread);
  for (int64_t r = 0; r < out.count; ++r) {
    for (int64_t o = 0; o < out.width; ++o) out[r][o] += sums.data()[r * out.width + o];
  }
}

template <class T>
void run_step(const Step& step, const Matrix& x, Rows<T> in, Rows<T> out, double* result) {
  const T *weight = static_cast<const T*>(step.weight), *bias = static_cast<const T*>(step.bias);
  auto each = [&](int64_t width, auto value) {
    for (int64_t r = 0; r < out.count; ++r) {
      for (int64_t j = 0; j < width; ++j) out[r][j] = value(r, j);
    }
  };
  switch (step.kind) {
    case StepKind::kZero:
      return void(memset(out.data, 0, out.count * out.stride * sizeof(T)));
    case StepKind::kCopy: {
      if (in.stride) return each(out.width, [&](int64_t r, int64_t j) { return in[r][j]; });
      const KeepDenormals keep;
      return each(out.width, [&](int64_t r, int64_t j) { return x.read<T>(r, j); });
    }
    case StepKind::kAdd:
      return each(out.width, [&](int64_t r, int64_t j) { return out[r][j] + in[r][j] * *weight; });
    case StepKind::kScores:
      return scores(step, x, out);
    case StepKind::kFlags:
      return flags(step, x, out);
    case StepKind::kLookUp:
      return look_up(step, x, out);
    case StepKind::kWaves:
      return waves(step, in, out);
    case StepKind::kDense:
      return dense(step, in, out);
    case StepKind::kClamp:
      return each(out.width, [&](int64_t r, int64_t j) {
        return lesser(greater(out[r][j], bias[j]), weight[j]);
      });
    case StepKind::kTreeLinear: {
      const KeepDenormals keep;
      return tree_linear({.x = x,
                          .forest = step.forest,
                          .dtype = out.matrix().dtype,
                          .outputs = out.stride,
                          .table = const_cast<T*>(weight),
                          .out = out.data},
                         kThisThread);
    }
    case StepKind::kSoftTrees:
      return add_soft_trees(step, in, out);
    case StepKind::kHardForest:
      return add_hard_forest(step, in.stride ? in.matrix() : x, out);
    case StepKind::kFinish:
      for (int64_t r = 0; r < out.count; ++r) {
        for (int64_t o = 0; o < out.width; ++o) *result++ += out[r][o];
      }
  }
}

template <class T>
void run_pass(const ProgramParams& p, const Step* begin, const Step* finish, Range range) {
  const int64_t block = lesser(lesser(finish->size, range.end - range.begin),
                               ceil_div(kBlockBytes, finish->count * sizeof(T)));
  const Scratch<T> buffers(block * finish->count);
  for (int64_t first = range.begin; first < range.end; first += block) {
    Matrix x = p.x;
    x.rows = lesser(block, range.end - first);
    x.data = x.dtype == Dtype::kFloat64 ? static_cast<const void*>(x.at<double>(first, 0))
                                        : x.at<float>(first, 0);
    auto rows = [&](const Span& s) {
      return Rows<T>{buffers.data() + s.start * block + s.first, s.stride, s.width, x.rows};
    };
    for (const Step* step = begin; step <= finish; ++step) {
      run_step(*step, x, rows(step->in), rows(step->out), p.result + first * p.outputs);
    }
  }
}

void run_rows(const ProgramParams& p, Range range) {
  const FlushDenormals flush;
  std::fill(p.result + range.begin * p.outputs, p.result + range.end * p.outputs, 0);
  for (const Step *begin = p.steps, *step = begin; step < p.steps + p.n_steps; ++step) {
    if (step->kind != StepKind::kFinish) continue;
    (p.dtype == Dtype::kFloat64 ? run_pass<double> : run_pass<float>)(p, begin, step, range);
    begin = step + 1;
  }
}

}  // namespace

void program(const ProgramParams& p, const Threads& threads) {
  // Each thread reads all the weights, which only some dozens of rows repay.
  parallel_ranges(threads, p.x.rows, 32, 50.0 * p.n_steps,
                  [&](Range range) { run_rows(p, range); });
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
