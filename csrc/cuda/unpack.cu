#include "cuda/unpack.cuh"

namespace deeptlf::cuda {

void unpack(const UnpackParams& p, Stream stream) {
  const auto kernel = p.element_size == 1   ? unpack_bits<uint8_t>
                      : p.element_size == 2 ? unpack_bits<uint16_t>
                      : p.element_size == 4 ? unpack_bits<uint32_t>
                                            : unpack_bits<uint64_t>;
  // A few waves only, so that a thread's one 64-bit division serves many stores.
  const unsigned blocks =
      lesser(blocks_for(p.words.rows * p.n_nodes * p.element_size, 16 * kThreads),
             32u * device_limits().multiprocessors);
  launch(kernel, blocks, kThreads, 0, stream, p);
}

}  // namespace deeptlf::cuda
