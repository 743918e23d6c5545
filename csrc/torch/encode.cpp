#include "torch/devices.h"
#include "torch/forest.h"

namespace deeptlf {
namespace {

Tensor encode(const Tensor& x, const ForestTensors& forest) {
  EncodeParams p{matrix_of("x", x), forest_of(forest, x)};
  check_columns(p.x, p.forest);
  const Tensor tests = aligned(forest[ForestFields::kTests]);
  p.forest.tests = static_cast<const int32_t*>(tests.const_data_ptr());
  Tensor words = allocate(x, {p.x.rows, p.forest.n_words()}, ScalarType::Int);
  p.words = static_cast<int32_t*>(words.mutable_data_ptr());
  if (words.numel()) DEEPTLF_RUN(encode, p, x);
  return words;
}

uint64_t bits_of_one(ScalarType type) {
  using enum ScalarType;
  if (type == Float) return bit_cast<uint32_t>(1.0f);
  if (type == Double) return bit_cast<uint64_t>(1.0);
  if (type == Half) return 0x3c00;
  if (type == BFloat16) return 0x3f80;
  for (ScalarType integer : {Bool, Byte, Char, Short, Int, Long}) {
    if (type == integer) return 1;
  }
  fail("dtype must be a real or boolean type, got ", torch::headeronly::toString(type));
}

Tensor unpack(const Tensor& words, int64_t n_nodes, std::optional<ScalarType> dtype) {
  if (words.dim() != 2 || words.scalar_type() != ScalarType::Int) {
    fail("words must be int32 of shape [rows, words], got ", describe(words));
  }
  if (n_nodes < 0 || n_nodes > 32 * words.size(1)) {
    fail("n_nodes must lie in [0, ", 32 * words.size(1), "], got ", n_nodes);
  }
  const ScalarType type = dtype.value_or(ScalarType::Float);
  const uint64_t one = bits_of_one(type);
  Tensor out = allocate(words, {words.size(0), n_nodes}, type);
  const Matrix view{words.const_data_ptr(), {}, words.size(0), words.size(1), words.stride(0),
                    words.stride(1)};
  const UnpackParams p{view, n_nodes, int(out.element_size()), one, out.mutable_data_ptr()};
  if (out.numel()) DEEPTLF_RUN(unpack, p, words);
  return out;
}

void add_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("encode", TORCH_BOX(&encode));
  m.impl("unpack", TORCH_BOX(&unpack));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def("encode(Tensor x, Tensor[] forest) -> Tensor");
  m.def("unpack(Tensor words, SymInt n_nodes, ScalarType? dtype=None) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) { add_kernels(m); }
#if DEEPTLF_CUDA
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CUDA, m) { add_kernels(m); }
#endif

}  // namespace deeptlf
