// The layers of an estimator's training step. deeptlf_kernels/networks/fused.py calls them.
#include <vector>

#include "torch/devices.h"

namespace deeptlf {
namespace {

using Optional = std::optional<Tensor>;
constexpr ScalarType kFloat = ScalarType::Float;

// The contents of a contiguous tensor of so many elements, or null if it has none.
template <class T = float>
T* contents(const char* name, const Tensor& t, int64_t count) {
  const ScalarType type = sizeof(T) == 4 ? kFloat : ScalarType::Long;
  if (!t.is_cpu() || t.scalar_type() != type || t.numel() != count || !t.is_contiguous()) {
    fail("unexpected ", name, ": ", describe(t));
  }
  return count ? static_cast<T*>(const_cast<void*>(t.const_data_ptr())) : nullptr;
}

Tensor fresh(const Tensor& like, Shape shape, float*& data) {
  Tensor t = allocate(like, shape, kFloat);
  data = contents("result", t, t.numel());
  return t;
}

// Its columns are adjacent, and a vector stands for equal rows.
Matrix rows_of(const char* name, const Tensor& t, int64_t rows, int64_t columns) {
  const bool one = t.dim() == 1;
  one ? check(name, t, {columns}, kFloat, t) : check(name, t, {rows, columns}, kFloat, t);
  if (!t.is_cpu() || !t.is_contiguous()) fail(name, " must be contiguous, and on the CPU");
  return {t.const_data_ptr(), Dtype::kFloat32, rows, columns, one ? 0 : columns, 1};
}

DenseParams dense_params(const Tensor& x, const Tensor& weight, bool transposed,
                         const Tensor& start) {
  const int64_t rows = matrix_of("x", x).rows, inputs = x.size(1);
  DenseParams p{.x = rows_of("x", x, rows, inputs), .transposed = transposed};
  const int64_t outputs =
      transposed ? matrix_of("weight", weight).rows : matrix_of("weight", weight).columns;
  if (!rows || !outputs) fail("a dense layer needs rows and outputs");
  p.weight = transposed ? rows_of("weight", weight, outputs, inputs).transposed()
                        : rows_of("weight", weight, inputs, outputs);
  p.start = rows_of("start", start, rows, outputs);
  return p;
}

std::tuple<Tensor, Tensor> dense_layer(const Tensor& x, const Tensor& weight, bool transposed,
                                       const Tensor& start, int64_t activation, double dropout,
                                       int64_t seed) {
  DenseParams p = dense_params(x, weight, transposed, start);
  if (activation < 0 || activation > int(Activation::kSwish)) fail("unexpected activation");
  if (!(dropout >= 0 && dropout < 1)) fail("unexpected dropout: ", dropout);
  p.activation = Activation(activation), p.dropout = dropout, p.seed = seed;
  const std::tuple results{fresh(x, {p.x.rows, p.weight.columns}, p.out),
                           fresh(x, {activation ? p.x.rows : 0, p.weight.columns}, p.slope)};
  run_on_cpu(cpu::active().dense_layer, p);
  return results;
}

// The gradients of x, weight and start. With `summed`, start was a vector.
std::tuple<Tensor, Tensor, Tensor> dense_layer_backward(const Tensor& grad, const Tensor& x,
                                                        const Tensor& weight, bool transposed,
                                                        const Tensor& slope, bool summed,
                                                        bool need_x) {
  const Tensor outer = dense(grad);
  DenseParams p = dense_params(x, weight, transposed, outer);
  const int64_t rows = p.x.rows, outputs = p.weight.columns;
  p.slope = contents("slope", slope, slope.numel() ? rows * outputs : 0);
  const Tensor inner = p.slope ? fresh(x, {rows, outputs}, p.out) : outer;
  const std::tuple grads{fresh(x, {need_x * rows, p.x.columns}, p.grad_x),
                         fresh(x, {weight.size(0), weight.size(1)}, p.grad_weight),
                         summed ? fresh(x, {outputs}, p.grad_bias) : inner};
  run_on_cpu(cpu::active().dense_layer_backward, p);
  return grads;
}

GatesParams gates_params(const Tensor& weight, const Tensor& bias, const Tensor& norm,
                         int64_t squash) {
  if (weight.dim() != 3 || !weight.numel()) fail("unexpected weight: ", describe(weight));
  if (squash < 0 || squash > GatesParams::kHardTanh) fail("unexpected activation");
  const int64_t gates = weight.size(0) * weight.size(1);
  return {GatesParams::Squash(squash),
          gates,
          weight.size(2),
          contents("weight", weight, weight.numel()),
          contents("bias", bias, gates),
          contents("norm", norm, gates)};
}

std::tuple<Tensor, Tensor> gates(const Tensor& weight, const Tensor& bias, const Tensor& norm,
                                 int64_t squash) {
  GatesParams p = gates_params(weight, bias, norm, squash);
  const int64_t trees = weight.size(0), each = weight.size(1);
  const std::tuple results{fresh(weight, {trees, each, p.inputs}, p.out_weight),
                           fresh(weight, {trees, each}, p.out_bias)};
  run_on_cpu(cpu::active().gates, p);
  return results;
}

// Turns the gradients of the results into those of weight and bias, and returns that of norm.
Tensor gates_backward(const Tensor& grad_weight, const Tensor& grad_bias, const Tensor& weight,
                      const Tensor& bias, const Tensor& norm, int64_t squash) {
  GatesParams p = gates_params(weight, bias, norm, squash);
  p.out_weight = contents("grad_weight", grad_weight, weight.numel());
  p.out_bias = contents("grad_bias", grad_bias, p.gates);
  const Tensor grad_norm = fresh(weight, {weight.size(0), weight.size(1)}, p.grad_norm);
  run_on_cpu(cpu::active().gates_backward, p);
  return grad_norm;
}

// `waves` is empty, or the curved columns and their waves' scale, bias and weight.
FeaturesParams features_params(const Tensor& numbers, const Tensor& codes, const Tensor& embedding,
                               const Tensor& means, const std::vector<Tensor>& waves,
                               const Optional& scales) {
  if (codes.dim() != 2 || (!waves.empty() && waves.size() != 4)) fail("unexpected features");
  FeaturesParams p{.rows = matrix_of("dense", numbers).rows,
                   .n_dense = numbers.size(1),
                   .n_labels = codes.size(1),
                   .n_curved = waves.empty() ? 0 : waves[0].numel(),
                   .n_codes = matrix_of("embedding", embedding).rows,
                   .size = embedding.size(1),
                   .n_means = matrix_of("means", means).rows,
                   .mean_size = means.size(1)};
  const bool has_tables = lesser(p.n_codes, p.n_means) > 0 && (p.n_codes | p.n_means) < 1ll << 31;
  if ((p.n_labels && !has_tables) || (p.n_curved && !p.n_dense)) fail("unexpected features");
  p.dense = contents("dense", numbers, p.rows * p.n_dense);
  p.codes = contents<int64_t>("codes", codes, p.rows * p.n_labels);
  p.embedding = contents("embedding", embedding, p.n_codes * p.size);
  p.means = contents("means", means, p.n_means * p.mean_size);
  if (scales) p.scales = contents("scales", *scales, p.scaled());
  if (waves.empty()) return p;
  p.curved = contents<int64_t>("curved", waves[0], p.n_curved);
  p.wave_scale = contents("wave_scale", waves[1], p.n_curved * p.kWaves);
  p.wave_bias = contents("wave_bias", waves[2], p.n_curved * p.kWaves);
  p.wave_weight = contents("wave_weight", waves[3], p.n_curved * p.kWaves * p.kCurves);
  return p;
}

Tensor features(const Tensor& numbers, const Tensor& codes, const Tensor& embedding,
                const Tensor& means, const std::vector<Tensor>& waves, const Optional& scales) {
  FeaturesParams p = features_params(numbers, codes, embedding, means, waves, scales);
  const Tensor out = fresh(numbers, {p.rows, p.width()}, p.out);
  if (p.out) run_on_cpu(cpu::active().features, p);
  return out;
}

// The gradients of the embedding, of the scales' logarithms, and of the waves.
std::vector<Tensor> features_backward(const Tensor& grad, const Tensor& out, const Tensor& numbers,
                                      const Tensor& codes, const Tensor& embedding,
                                      const Tensor& means, const std::vector<Tensor>& waves,
                                      const Optional& scales) {
  FeaturesParams p = features_params(numbers, codes, embedding, means, waves, scales);
  const Tensor outer = dense(grad);
  p.grad = contents("grad", outer, p.rows * p.width());
  p.out = contents("out", out, p.rows * p.width());
  const std::vector grads{fresh(out, {p.n_codes, p.size}, p.grad_embedding),
                          fresh(out, {scales ? p.scaled() : 0}, p.grad_log_scales),
                          fresh(out, {p.n_curved, p.kWaves, 1}, p.grad_wave_scale),
                          fresh(out, {p.n_curved, p.kWaves, 1}, p.grad_wave_bias),
                          fresh(out, {p.n_curved, p.kCurves, p.kWaves}, p.grad_wave_weight)};
  run_on_cpu(cpu::active().features_backward, p);
  return grads;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def(
      "_dense_cpu(Tensor x, Tensor weight, bool transposed, Tensor start, int activation, "
      "float dropout, int seed) -> (Tensor, Tensor)");
  m.def(
      "_dense_backward_cpu(Tensor grad, Tensor x, Tensor weight, bool transposed, Tensor slope, "
      "bool summed, bool need_x) -> (Tensor, Tensor, Tensor)");
  m.def("_gates_cpu(Tensor weight, Tensor bias, Tensor norm, int squash) -> (Tensor, Tensor)");
  m.def(
      "_gates_backward_cpu(Tensor(a!) grad_weight, Tensor(b!) grad_bias, Tensor weight, "
      "Tensor bias, Tensor norm, int squash) -> Tensor");
  m.def(
      "_features_cpu(Tensor dense, Tensor codes, Tensor embedding, Tensor means, Tensor[] waves, "
      "Tensor? scales) -> Tensor");
  m.def(
      "_features_backward_cpu(Tensor grad, Tensor out, Tensor dense, Tensor codes, "
      "Tensor embedding, Tensor means, Tensor[] waves, Tensor? scales) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) {
  m.impl("_dense_cpu", TORCH_BOX(&dense_layer));
  m.impl("_dense_backward_cpu", TORCH_BOX(&dense_layer_backward));
  m.impl("_gates_cpu", TORCH_BOX(&gates));
  m.impl("_gates_backward_cpu", TORCH_BOX(&gates_backward));
  m.impl("_features_cpu", TORCH_BOX(&features));
  m.impl("_features_backward_cpu", TORCH_BOX(&features_backward));
}

}  // namespace deeptlf
