#include "cuda/tree_linear.cuh"

namespace deeptlf::cuda {
namespace {

template <class T, bool Backward>
void run(const TreeLinearParams& p, Stream stream) {
  const TableShape shape(p.forest, p.outputs);
  auto entries = [&] {
    const dim3 grid(blocks_for(shape.bins, kThreads / shape.width),
                    unsigned(lesser<int64_t>(shape.chunks, 65535)));
    launch(tree_linear_entries<T, Backward>, grid, kThreads, 0, stream, p);
  };
  auto scan = [&] {
    const unsigned blocks = blocks_for(p.forest.n_groups * shape.chunks * shape.width, kThreads);
    launch(tree_linear_scan<T, Backward>, blocks, kThreads, 0, stream, p);
  };
  auto rows = [&] {
    // Blocks that divide a tile's chunks each bin its rows, so they do so only to fill the device.
    const unsigned tiles = blocks_for(p.x.rows, kRowTile);
    const unsigned shares =
        lesser(ceil_div(4 * device_limits().multiprocessors, tiles), shape.chunks);
    launch(tree_linear_rows<T, Backward>, dim3(tiles, shares), kThreads, kBinsSharedBytes, stream,
           p);
  };

  if (Backward) {
    fill_zero(p.table, shape.size() * sizeof(T), stream);
    fill_zero(p.out, p.forest.n_nodes * p.outputs * sizeof(T), stream);
    rows(), scan(), entries();
  } else {
    if (p.weight) entries(), scan();
    rows();
  }
}

}  // namespace

void tree_linear(const TreeLinearParams& p, Stream stream) {
  p.dtype == Dtype::kFloat64 ? run<double, false>(p, stream) : run<float, false>(p, stream);
}

void tree_linear_backward(const TreeLinearParams& p, Stream stream) {
  p.dtype == Dtype::kFloat64 ? run<double, true>(p, stream) : run<float, true>(p, stream);
}

}  // namespace deeptlf::cuda
