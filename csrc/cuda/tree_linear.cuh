// The table (TableShape) lives in global memory and is meant to stay in the L2 cache.
//
// Forward: sum each bin's entries, scan each group, then look rows up. Backward, the same steps
// transposed: add the gradient into a histogram, scan each group backwards, then add each bin to
// its entries. A block of the row kernels bins 16 rows into shared memory, and a thread then moves
// 16 bytes of one table row per group.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

constexpr int kRowTile = 16, kGroupTile = 256;
constexpr int kBinsSharedBytes = kRowTile * (kGroupTile + 1) * sizeof(int32_t);
constexpr int kScanBatch = 8;  // loads in flight for each thread of a scan

template <class T>
using Columns = Pack<T, 16 / sizeof(T)>;

template <class T>
__device__ void atomic_add(T* to, const Columns<T>& values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 4) {
    atomicAdd(reinterpret_cast<float4*>(to), bit_cast<float4>(values));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < int(16 / sizeof(T)); ++i) atomicAdd(to + i, values.v[i]);
  }
}

// A thread to a table cell. Forward it becomes the sum of its bin's entries; backward it is added
// to each of them.
template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads, 4) tree_linear_entries(const TreeLinearParams p) {
  const TableShape shape(p.forest, p.outputs);
  const int lane = threadIdx.x % shape.width, bins_per_block = kThreads / shape.width;
  if (int(threadIdx.x) >= bins_per_block * shape.width) return;
  for (int64_t chunk = blockIdx.y; chunk < shape.chunks; chunk += gridDim.y) {
    const int64_t column = chunk * shape.width + lane;
    for (int64_t bin = int64_t(blockIdx.x) * bins_per_block + threadIdx.x / shape.width;
         bin < shape.bins; bin += int64_t(gridDim.x) * bins_per_block) {
      T& cell = static_cast<T*>(p.table)[chunk * shape.chunk_size() + bin * shape.width + lane];
      const int32_t end = column < p.outputs ? p.forest.first_entry(bin + 1) : 0;
      T sum = Backward ? cell : 0;
#pragma unroll 8
      for (int32_t e = p.forest.first_entry(bin); e < end; ++e) {
        const auto [node, subtract] = p.forest.entry(e);
        if constexpr (Backward) {
          atomicAdd(static_cast<T*>(p.out) + node * p.outputs + column, subtract ? -sum : sum);
        } else {
          const T weight = static_cast<const T*>(p.weight)[node * p.outputs + column];
          sum += subtract ? -weight : weight;
        }
      }
      if (!Backward) cell = sum;
    }
  }
}

// A thread to a column of a group. Forward each bin gains its parent; backward, its children.
template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) tree_linear_scan(const TreeLinearParams p) {
  const TableShape shape(p.forest, p.outputs);
  const int64_t per_group = shape.chunks * shape.width;
  for (int64_t item = first_item(); item < p.forest.n_groups * per_group; item += item_step()) {
    const Group group = p.forest.group(item / per_group);
    const int64_t column = item % per_group;
    T* base = static_cast<T*>(p.table) + column / shape.width * shape.chunk_size() +
              int64_t(group.first_bin + kBaseBin) * shape.width + column % shape.width;
    auto cell = [&](int32_t i) -> T& {
      return base[int64_t(Backward ? group.n_cuts - i : 1 + i) * shape.width];
    };
    T carry = Backward ? 0 : *base;
    for (int32_t first = 0; first < group.n_cuts; first += kScanBatch) {
      T batch[kScanBatch];
#pragma unroll
      for (int i = 0; i < kScanBatch; ++i)
        batch[i] = first + i < group.n_cuts ? cell(first + i) : 0;
#pragma unroll
      for (int i = 0; i < kScanBatch; ++i) {
        const T sum = carry + batch[i];
        if (first + i < group.n_cuts && !(Backward && group.categorical())) cell(first + i) = sum;
        if (Backward || !group.categorical()) carry = sum;
      }
    }
    if (Backward) *base += carry;
  }
}

// blockIdx.x strides over tiles of rows, and blockIdx.y over chunks.
template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads, 4) tree_linear_rows(const TreeLinearParams p) {
  constexpr int N = 16 / sizeof(T);
  const TableShape shape(p.forest, p.outputs);
  const int packs = shape.width / N;
  int32_t* bins = shared_memory();

  for (int64_t first_row = int64_t(blockIdx.x) * kRowTile; first_row < p.x.rows;
       first_row += int64_t(gridDim.x) * kRowTile) {
    const int rows = int(lesser<int64_t>(p.x.rows - first_row, int{kRowTile}));
    for (int32_t first_group = 0; first_group < p.forest.n_groups; first_group += kGroupTile) {
      const int groups = lesser(p.forest.n_groups - first_group, int{kGroupTile});
      __syncthreads();
      for (int i = threadIdx.x; i < rows * groups; i += kThreads) {
        const Group group = p.forest.group(first_group + i % groups);
        int32_t bin;
        find_bins<1>(p.forest, group, p.x, first_row + i / groups, &bin);
        bins[i / groups * (kGroupTile + 1) + i % groups] = group.first_bin + bin;
      }
      __syncthreads();

      for (int64_t chunk = blockIdx.y; chunk < shape.chunks; chunk += gridDim.y) {
        for (int i = threadIdx.x; i < rows * packs; i += kThreads) {
          const int32_t* row_bins = bins + i / packs * (kGroupTile + 1);
          const int64_t row = first_row + i / packs, column = chunk * shape.width + i % packs * N;
          if (column >= p.outputs) continue;
          T* table = static_cast<T*>(p.table) + chunk * shape.chunk_size() + i % packs * N;
          Columns<T> sum{};
          if constexpr (Backward) {
#pragma unroll
            for (int j = 0; j < N; ++j) {
              if (column + j < p.outputs) sum.v[j] = *p.grad.at<T>(row, column + j);
            }
            for (int g = 0; g < groups; ++g) {
              atomic_add(table + int64_t(row_bins[g]) * shape.width, sum);
            }
          } else {
#pragma unroll 4
            for (int g = 0; g < groups; ++g) {
              const auto line = Columns<T>::read(table + int64_t(row_bins[g]) * shape.width);
#pragma unroll
              for (int j = 0; j < N; ++j) sum.v[j] += line.v[j];
            }
            T* out = static_cast<T*>(p.out) + row * p.outputs + column;
            const T* start = first_group ? out
                             : p.bias    ? static_cast<const T*>(p.bias) + column
                                         : nullptr;
#pragma unroll
            for (int j = 0; j < N; ++j) {
              if (column + j >= p.outputs) continue;
              if (start) sum.v[j] += start[j];
              if (p.outputs % N) out[j] = sum.v[j];
            }
            if (p.outputs % N == 0) sum.write(out);
          }
        }
      }
    }
  }
}

}  // namespace deeptlf::cuda
