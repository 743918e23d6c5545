// A row to a lane. A tile of rows is first turned into one array of keys per slot, which settles
// NaN, missing values and float64. A numeric node then costs one compare and one masked OR per
// vector of rows, with no gather, however many features there are. Finished words are transposed
// back to rows a square at a time.
#include <bit>

#include "cpu/keys.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int W = kLanes<int32_t>;

DEEPTLF_INLINE Ints with_bit_if_above(Ints word, Ints bit, Ints key, Ints limit) {
#ifdef __AVX512F__
  const __mmask16 above = _mm512_cmplt_epi32_mask(__m512i(limit), __m512i(key));
  return Ints(_mm512_mask_or_epi32(__m512i(word), above, __m512i(word), __m512i(bit)));
#elif defined(__aarch64__)
  return vbslq_s32(uint32x4_t(bit), key > limit, word);
#else
  return word | ((key > limit) & bit);
#endif
}

struct BitTable {
  int32_t bit[32];
  constexpr BitTable() {
    for (int i = 0; i < 32; ++i) bit[i] = 1 << i;
  }
};
constexpr BitTable kBits;

template <int V, bool Categorical>
void encode_rows(const EncodeParams& p, Range range) {
  constexpr int Tile = V * W;
  const ForestView forest = p.forest;
  const int64_t n_words = forest.n_words();
  // Rounded up so that a mask bounds a slot. Only a forged forest reaches the spare ones.
  const uint32_t slot_mask = std::bit_ceil(uint32_t(forest.n_slots)) - 1;
  const Scratch<int32_t> scratch((int64_t(slot_mask) + 1) * Tile);
  int32_t* keys = scratch.data();
  alignas(64) int32_t words[W * Tile];

  for (int64_t row = range.begin; row < range.end; row += Tile) {
    const int64_t rows = lesser<int64_t>(Tile, range.end - row);
    fill_slots<Tile>(forest, p.x, row, rows, keys, Tile);
    const int32_t *slots = forest.tests, *limits = forest.limits(p.x);
    for (int64_t first = 0; first < n_words; first += W) {
      const int64_t count = lesser<int64_t>(W, n_words - first);
      for (int64_t w = 0; w < count; ++w, slots += 32, limits += 32) {
        Ints word[V] = {};
#pragma GCC unroll 4
        for (int j = 0; j < 32; ++j) {
          const bool listed = Categorical && slots[j] < 0;
          const int32_t* key = keys + int64_t((listed ? ~slots[j] : slots[j]) & slot_mask) * Tile;
          const Ints bit = splat(kBits.bit[j]), limit = splat(limits[j]);
          DEEPTLF_UNROLL
          for (int v = 0; v < V; ++v) {
            word[v] = listed ? word[v] | (bit & in_set(forest, limits[j], load(key + v * W)))
                             : with_bit_if_above(word[v], bit, load(key + v * W), limit);
          }
        }
        DEEPTLF_UNROLL
        for (int v = 0; v < V; ++v) store(words + w * Tile + v * W, word[v]);
      }
      lanes_to_rows(words, Tile, rows, count, p.words + row * n_words + first, n_words);
    }
  }
}

template <int V>
void encode_rows(const EncodeParams& p, Range range) {
  p.forest.n_set_words ? encode_rows<V, true>(p, range) : encode_rows<V, false>(p, range);
}

}  // namespace

void encode(const EncodeParams& p, const Threads& threads) {
  // Taller tiles read the nodes less often, for as long as their keys fit in the L1 cache.
  constexpr int kTallest = W == 16 ? 4 : 8;
  const bool tall = int64_t(p.forest.n_slots) * kTallest * kVectorBytes <= 28 * 1024;
  const double cycles = double(p.forest.n_nodes) / W + p.forest.n_slots;
  parallel_ranges(threads, p.x.rows, W, cycles, [&](Range range) {
    const KeepDenormals keep;
    const int64_t rows = range.end - range.begin;
    if (rows <= W) return encode_rows<1>(p, range);
    if (rows <= kTallest / 2 * W || !tall) return encode_rows<kTallest / 2>(p, range);
    encode_rows<kTallest>(p, range);
  });
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
