// A bit to a lane: a word is broadcast and tested against each lane's own bit. The stores are the
// whole cost.
#include "cpu/simd.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

// T is the integer type as wide as the output's.
template <class T>
void unpack_rows(const UnpackParams p, Range range) {
  constexpr int W = kLanes<int32_t>;
  const Vec<int32_t> lane_bit = 1 << lane_numbers<int32_t>();
  const T one = T(p.one);
  for (int64_t row = range.begin; row < range.end; ++row) {
    T* out = static_cast<T*>(p.out) + row * p.n_nodes;
    for (int64_t node = 0; node < p.n_nodes; node += 32) {
      const int32_t word = *p.words.at<int32_t>(row, node / 32);
      const int count = int(lesser<int64_t>(32, p.n_nodes - node));
      int j = 0;
      for (; j + W <= count; j += W) {
        const Vec<T, W> bits =
            __builtin_convertvector((word >> j & lane_bit) != 0, Vec<T, W>) & one;
        memcpy(out + node + j, &bits, sizeof bits);
      }
      for (; j < count; ++j) out[node + j] = -(word >> j & 1) & one;
    }
  }
}

}  // namespace

void unpack(const UnpackParams& p, const Threads& threads) {
  parallel_ranges(threads, p.words.rows, 1, p.n_nodes * p.element_size / 8.0, [&](Range range) {
    if (p.element_size == 1) return unpack_rows<int8_t>(p, range);
    if (p.element_size == 2) return unpack_rows<int16_t>(p, range);
    if (p.element_size == 4) return unpack_rows<int32_t>(p, range);
    unpack_rows<int64_t>(p, range);
  });
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
