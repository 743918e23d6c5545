#include "cuda/hard_forest.cuh"

namespace deeptlf::cuda {
namespace {

template <class Use>
void route(const HardForestParams& p, Stream stream) {
  const bool staged = route_shared_bytes(p.forest.n_slots) <= device_limits().shared_bytes;
  launch(route_rows<Use>, blocks_for(p.x.rows, kRouteRows), kThreads,
         route_shared_bytes(staged ? p.forest.n_slots : 0), stream, p, staged);
}

template <class T>
void backward(const HardForestParams& p, Stream stream) {
  fill_zero(p.out, p.n_leaves() * p.width() * sizeof(T), stream);
  route<AddGradients<T>>(p, stream);
}

}  // namespace

void leaf_index(const HardForestParams& p, Stream stream) { route<WritePlaces>(p, stream); }

void hard_forest(const HardForestParams& p, Stream stream) {
  (p.dtype == Dtype::kFloat32 ? route<AddLeaves<float>> : route<AddLeaves<double>>)(p, stream);
}

void hard_forest_backward(const HardForestParams& p, Stream stream) {
  (p.dtype == Dtype::kFloat32 ? backward<float> : backward<double>)(p, stream);
}

}  // namespace deeptlf::cuda
