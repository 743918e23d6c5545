// The gates of a training step's soft trees. With t a gate's squashed weights, its result is
// t |t| norm / sum(t^2), which two passes over a row in the L1 cache give, forward or backward.
#include "cpu/simd.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int W = kLanes<float>;
using V = Vec<float>;

DEEPTLF_INLINE V magnitude(V v) { return V(Vec<int32_t>(v) & INT32_MAX); }

// Near zero a series keeps the relative precision that a difference of sigmoids would lose.
DEEPTLF_INLINE V squashed(GatesParams::Squash squash, V w) {
  if (squash == GatesParams::kIdentity) return w;
  if (squash == GatesParams::kHardTanh) return w > 1 ? splat(1.f) : w < -1 ? splat(-1.f) : w;
  const V s = w * w, series = w + w * s * (s * (2.f / 15 - s * (17.f / 315)) - 1.f / 3);
  return s < 0.03f ? series : 2 * sigmoid<float>(2 * w) - 1;
}

DEEPTLF_INLINE V slope(GatesParams::Squash squash, V t) {
  if (squash == GatesParams::kIdentity) return splat(1.f);
  return squash == GatesParams::kTanh ? 1 - t * t : magnitude(t) < 1 ? splat(1.f) : V{};
}

// A vector of gates shares its sums across lanes, and its divisions.
template <bool Backward>
void run(const GatesParams& shared, const Threads& threads) {
  parallel_ranges(threads, shared.gates, W, 2.0 * shared.inputs, [&](Range own) {
    const GatesParams p = shared;  // a copy that no store can alias
    const FlushDenormals flush;
    const int64_t inputs = p.inputs, stride = round_up(inputs, W);
    const Scratch<float> kept(W * stride), lines(Backward * W * stride);
    for (int64_t first = own.begin; first < own.end; first += W) {
      const int64_t count = lesser<int64_t>(W, own.end - first);
      V squares[W] = {}, dots[W] = {};
      for (int64_t g = 0; g < count; ++g) {
        V square{}, dot{};
        for (int64_t c = 0; c < inputs; c += W) {
          const int64_t at = (first + g) * inputs + c;
          const V t = squashed(p.squash, load(p.weight + at, inputs - c));
          store(kept.data() + g * stride + c, t);
          square += t * t;
          if (!Backward) continue;
          const V grad = load(p.out_weight + at, inputs - c) * magnitude(t);
          store(lines.data() + g * stride + c, grad);
          dot += grad * t;
        }
        squares[g] = square, dots[g] = dot;
      }
      const V share = 1 / (sum_each<float>(squares) + 1e-12f);
      const V norm = load(p.norm + first, count), bias = load(p.bias + first, count);
      const V factor = norm * share, mean = Backward ? sum_each<float>(dots) * share : V{};
      const V outer = Backward ? load(p.out_bias + first, count) : bias;
      if (Backward) store(p.grad_norm + first, mean + outer * bias, count);
      store(p.out_bias + first, outer * norm, count);
      for (int64_t g = 0; g < count; ++g) {
        for (int64_t c = 0; c < inputs; c += W) {
          const V t = load(kept.data() + g * stride + c);
          const V value = Backward ? 2 * slope(p.squash, t) *
                                         (load(lines.data() + g * stride + c) - mean[g] * t)
                                   : t * magnitude(t);
          store(p.out_weight + (first + g) * inputs + c, value * factor[g], inputs - c);
        }
      }
    }
  });
}

}  // namespace

void gates(const GatesParams& p, const Threads& threads) { run<false>(p, threads); }

void gates_backward(const GatesParams& p, const Threads& threads) { run<true>(p, threads); }

}  // namespace deeptlf::cpu::DEEPTLF_ISA
