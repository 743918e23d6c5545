// A block takes a tile of 32 * R rows, R to a lane, and stages one array of keys per slot in shared
// memory. A warp then builds a word at a time: all lanes test the same node, so a node costs one
// conflict-free load of R keys whatever its feature. Words pass through shared memory 32 at a time,
// so that they leave in 128-byte stores.
//
// Each array is padded by one pack, which keeps the two transposing accesses free of conflicts too.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

constexpr int kWordsPerRound = 32;

template <int R>
constexpr int kSlotStride = 33 * R;

template <int R>
constexpr int64_t encode_shared_bytes(int64_t n_slots) {
  return (n_slots + kWordsPerRound) * kSlotStride<R> * sizeof(int32_t);
}

// Here a lane is a slot: slots come in order of feature, so the reads coalesce.
template <int R>
__device__ void stage_keys(const ForestView& forest, const Matrix& x, int64_t row, int32_t* keys) {
  const int first = threadIdx.x / 32 * R;
  const bool plain = x.dtype == Dtype::kFloat32 && !forest.missing && row + 32 * R <= x.rows;
  for (int s = threadIdx.x % 32; s < forest.n_slots; s += 32) {
    const int32_t slot = forest.slots[s];
    const Group group = forest.group(slot >> 1);
    Pack<int32_t, R> key;
    if (plain && group.kind == kNumeric) {
      // With no branch between them, all of a thread's loads are in flight at once.
      const float* column = x.at<float>(row + first, group.feature);
#pragma unroll
      for (int r = 0; r < 32 * R; r += kWarps * R) {
#pragma unroll
        for (int i = 0; i < R; ++i) {
          const float value = column[(r + i) * x.row_stride];
          key.v[i] = value != value ? missing_key(slot) : key_of(value);
        }
        key.write(keys + s * kSlotStride<R> + first + r);
      }
    } else {
#pragma unroll 1
      for (int r = first; r < 32 * R; r += kWarps * R) {
        fill_slot<R>(forest, slot, group, x, row + r, key.v);
        key.write(keys + s * kSlotStride<R> + r);
      }
    }
  }
}

template <int R, bool Categorical>
__device__ Pack<int32_t, R> encode_word(const ForestView& forest, const int32_t* slots,
                                        const int32_t* limits, const int32_t* lane_keys) {
  Pack<int32_t, R> word{};
#pragma unroll(Categorical ? 1 : 8)
  for (int first = 0; first < 32; first += 4) {
    const auto slot = Pack<int32_t, 4>::read(slots + first);
    const auto limit = Pack<int32_t, 4>::read(limits + first);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const bool listed = Categorical && slot.v[j] < 0;
      const int32_t s = bounded(listed ? ~slot.v[j] : slot.v[j], forest.n_slots - 1);
      const auto key = Pack<int32_t, R>::read(lane_keys + s * kSlotStride<R>);
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (listed ? forest.in_set(limit.v[j], key.v[r]) : key.v[r] > limit.v[j]) {
          word.v[r] |= 1 << (first + j);
        }
      }
    }
  }
  return word;
}

// blockIdx.x strides over tiles, and blockIdx.y over rounds of words.
template <int R, bool Categorical>
__global__ void __launch_bounds__(kThreads, 3 - (kTuring && R > 1))
    encode_tiles(const EncodeParams p) {
  using Keys = Pack<int32_t, R>;
  constexpr int kStride = kSlotStride<R>, kTile = 32 * R;
  const ForestView& forest = p.forest;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, n_words = forest.n_words();
  int32_t *words = shared_memory(), *keys = words + kWordsPerRound * kStride;

  for (int64_t row = int64_t(blockIdx.x) * kTile; row < p.x.rows;
       row += int64_t(gridDim.x) * kTile) {
    stage_keys<R>(forest, p.x, row, keys);
    for (int first = blockIdx.y * kWordsPerRound; first < n_words;
         first += gridDim.y * kWordsPerRound) {
      const int count = lesser(n_words - first, int{kWordsPerRound});
      __syncthreads();
      for (int w = warp; w < count; w += kWarps) {
        const int64_t node = 32 * int64_t(first + w);
        encode_word<R, Categorical>(forest, forest.tests + node, forest.limits(p.x) + node,
                                    keys + lane * R)
            .write(words + w * kStride + lane * R);
      }
      __syncthreads();
      // Each warp stores a run of rows, a lane to a word.
      constexpr int kRun = kTile / kWarps;
      const int rows = lane < count ? int(lesser<int64_t>(p.x.rows - row, kTile)) - warp * kRun : 0;
      int32_t* out = p.words + (row + warp * kRun) * n_words + first + lane;
#pragma unroll 1  // unrolled, its addresses spill on sm_80
      for (int r = 0; r < kRun; r += R) {
        const Keys word = Keys::read(words + lane * kStride + warp * kRun + r);
#pragma unroll
        for (int i = 0; i < R; ++i, out += n_words) {
          if (r + i < rows) *out = word.v[i];
        }
      }
    }
  }
}

// A lane to a node and a ballot to a word, straight from global memory: for a few rows, and for
// forests with more slots than shared memory holds.
__global__ void __launch_bounds__(kThreads) encode_direct(const EncodeParams p) {
  const ForestView& forest = p.forest;
  const int64_t n_words = forest.n_words();
  for (int64_t item = first_item(); item / 32 < p.x.rows * n_words; item += item_step()) {
    const int64_t row = item / 32 / n_words, node = item - row * n_words * 32;
    const int32_t test = forest.tests[node], limit = forest.limits(p.x)[node];
    const bool listed = test < 0 && forest.n_set_words;
    const int32_t slot = forest.slots[bounded(listed ? ~test : test, forest.n_slots - 1)];
    int32_t key;
    fill_slot<1>(forest, slot, forest.group(slot >> 1), p.x, row, &key);
    const uint32_t word = __ballot_sync(~0u, listed ? forest.in_set(limit, key) : key > limit);
    if (item % 32 == 0) p.words[item / 32] = word;
  }
}

}  // namespace deeptlf::cuda
