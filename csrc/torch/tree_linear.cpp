// The table path of tree_linear. deeptlf_kernels/ops/tree_linear.py decides when to take it.
#include "torch/devices.h"
#include "torch/forest.h"

namespace deeptlf {
namespace {

// `values` is a matrix with a column per output.
TreeLinearParams params_for(const ForestTensors& forest, const Tensor& values) {
  TreeLinearParams p{.forest = forest_of(forest, values),
                     .dtype = arithmetic_dtype("weight", values),
                     .outputs = matrix_of("weight", values).columns};
  return p;
}

void set_rows(TreeLinearParams& p, const Tensor& x, const Tensor& values) {
  check_device("weight", values, x);
  p.x = matrix_of("x", x);
  check_columns(p.x, p.forest);
  if (!p.x.rows || !p.forest.n_nodes || !p.outputs) fail("the table path needs non-empty operands");
}

Tensor new_table(TreeLinearParams& p, const Tensor& like) {
  const TableShape shape(p.forest, p.outputs);
  Tensor table = allocate(like, {shape.chunks, shape.bins, shape.width}, like.scalar_type());
  p.table = table.mutable_data_ptr();
  return table;
}

Tensor finish_forward(TreeLinearParams& p, const Tensor& x, const std::optional<Tensor>& bias,
                      ScalarType type) {
  if (bias) check("bias", *bias, {p.outputs}, type, x);
  const Tensor dense_bias = bias ? dense(*bias) : x;
  p.bias = bias ? dense_bias.const_data_ptr() : nullptr;
  Tensor out = allocate(x, {p.x.rows, p.outputs}, type);
  p.out = out.mutable_data_ptr();
  DEEPTLF_RUN(tree_linear, p, x);
  return out;
}

Tensor tree_table(const ForestTensors& forest, const Tensor& weight) {
  TreeLinearParams p = params_for(forest, weight);
  check("weight", weight, {p.forest.n_nodes, p.outputs}, weight.scalar_type(), weight);
  const Tensor dense_weight = dense(weight), table = new_table(p, weight);
  p.weight = dense_weight.const_data_ptr();
  if (table.numel()) run_on_cpu(cpu::active().tree_table, p);
  return table;
}

Tensor tree_lookup(const Tensor& x, const ForestTensors& forest, const Tensor& table,
                   int64_t outputs, const std::optional<Tensor>& bias) {
  TreeLinearParams p{.forest = forest_of(forest, x),
                     .dtype = arithmetic_dtype("table", table),
                     .outputs = greater<int64_t>(outputs, 0)};
  set_rows(p, x, table);
  const TableShape shape(p.forest, p.outputs);
  check("table", table, {shape.chunks, shape.bins, shape.width}, table.scalar_type(), x);
  const Tensor dense_table = aligned(dense(table));
  p.table = const_cast<void*>(dense_table.const_data_ptr());
  return finish_forward(p, x, bias, table.scalar_type());
}

Tensor tree_linear(const Tensor& x, const ForestTensors& forest, const Tensor& weight,
                   const std::optional<Tensor>& bias) {
  TreeLinearParams p = params_for(forest, weight);
  set_rows(p, x, weight);
  check("weight", weight, {p.forest.n_nodes, p.outputs}, weight.scalar_type(), x);
  const Tensor dense_weight = dense(weight);
  p.weight = dense_weight.const_data_ptr();
  const Tensor workspace = x.is_cuda() ? new_table(p, weight) : x;
  return finish_forward(p, x, bias, weight.scalar_type());
}

Tensor tree_linear_backward(const Tensor& grad, const Tensor& x, const ForestTensors& forest) {
  TreeLinearParams p = params_for(forest, grad);
  set_rows(p, x, grad);
  check("grad", grad, {p.x.rows, p.outputs}, grad.scalar_type(), x);
  p.grad = matrix_of("grad", grad);
  const Tensor workspace = x.is_cuda() ? new_table(p, grad) : x;
  Tensor out = allocate(x, {p.forest.n_nodes, p.outputs}, grad.scalar_type());
  p.out = out.mutable_data_ptr();
  DEEPTLF_RUN(tree_linear_backward, p, x);
  return out;
}

void add_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("_tree_lookup", TORCH_BOX(&tree_lookup));
  m.impl("_tree_linear_table", TORCH_BOX(&tree_linear));
  m.impl("_tree_linear_table_backward", TORCH_BOX(&tree_linear_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def("_tree_table(Tensor[] forest, Tensor weight) -> Tensor");
  m.def(
      "_tree_lookup(Tensor x, Tensor[] forest, Tensor table, int outputs, Tensor? bias) -> Tensor");
  m.def("_tree_linear_table(Tensor x, Tensor[] forest, Tensor weight, Tensor? bias) -> Tensor");
  m.def("_tree_linear_table_backward(Tensor grad, Tensor x, Tensor[] forest) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) {
  add_kernels(m);
  m.impl("_tree_table", TORCH_BOX(&tree_table));
}
#if DEEPTLF_CUDA
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CUDA, m) { add_kernels(m); }
#endif

}  // namespace deeptlf
