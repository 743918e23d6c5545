#include "cuda/encode.cuh"

namespace deeptlf::cuda {
namespace {

template <int R>
void launch_tiles(const EncodeParams& p, const Limits& limits, Stream stream) {
  // With too few tiles to fill the device, blocks divide a tile's words and each stages its keys.
  const unsigned tiles = blocks_for(p.x.rows, 32 * R);
  const unsigned shares = lesser(ceil_div(4 * limits.multiprocessors, tiles),
                                 ceil_div(p.forest.n_words(), kWordsPerRound));
  launch(p.forest.n_set_words ? encode_tiles<R, true> : encode_tiles<R, false>, dim3(tiles, shares),
         kThreads, encode_shared_bytes<R>(p.forest.n_slots), stream, p);
}

}  // namespace

void encode(const EncodeParams& p, Stream stream) {
  const Limits limits = device_limits();
  const int64_t slots = p.forest.n_slots;
  // Tall tiles need the rows to occupy every multiprocessor, and room for two blocks on each.
  if (p.x.rows >= 64 * limits.multiprocessors &&
      2 * encode_shared_bytes<4>(slots) <= limits.shared_bytes) {
    launch_tiles<4>(p, limits, stream);
  } else if (p.x.rows >= 16 && encode_shared_bytes<1>(slots) <= limits.shared_bytes) {
    launch_tiles<1>(p, limits, stream);
  } else {
    launch(encode_direct, blocks_for(p.x.rows * p.forest.n_words(), kWarps), kThreads, 0, stream,
           p);
  }
}

}  // namespace deeptlf::cuda
