// The CPU kernels of leaf_weights and neurotree. Their public operators are in deeptlf_kernels/ops,
// since they also choose Triton.
#include <bit>
#include <vector>

#include "torch/devices.h"

namespace deeptlf {
namespace {

int depth_of(int64_t leaves) {
  if (leaves < 2 || leaves > 1024 || !std::has_single_bit(uint64_t(leaves))) {
    fail("unexpected number of leaves: ", leaves);
  }
  return std::countr_zero(uint64_t(leaves));
}

// Rows and trees as one dimension.
Tensor merged(const Tensor& t) {
  if (t.dim() != 3) fail("expected [rows, trees, nodes], got ", describe(t));
  arithmetic_dtype("node_weights", t);
  return torch::stable::reshape(t, {t.size(0) * t.size(1), t.size(2)});
}

Tensor leaf_weights(const Tensor& nodes) {
  const Tensor flat = merged(nodes);
  LeafWeightsParams p{.nodes = matrix_of("nodes", flat), .depth = depth_of(nodes.size(2) + 1)};
  Tensor out = allocate(nodes, {nodes.size(0), nodes.size(1), 1 << p.depth}, nodes.scalar_type());
  p.out = out.mutable_data_ptr();
  if (out.numel()) run_on_cpu(cpu::active().leaf_weights, p);
  return out;
}

Tensor leaf_weights_backward(const Tensor& grad, const Tensor& nodes) {
  const Tensor flat = merged(nodes), flat_grad = merged(grad);
  LeafWeightsParams p{matrix_of("nodes", flat), matrix_of("grad", flat_grad),
                      depth_of(nodes.size(2) + 1)};
  check("grad", flat_grad, {p.nodes.rows, 1 << p.depth}, nodes.scalar_type(), nodes);
  Tensor out = allocate(nodes, {nodes.size(0), nodes.size(1), nodes.size(2)}, nodes.scalar_type());
  p.out = out.mutable_data_ptr();
  if (out.numel()) run_on_cpu(cpu::active().leaf_weights_backward, p);
  return out;
}

// `p` holds the rows, and the trees, of `count` members one after another.
struct Members {
  cpu::Kernel<NeuroTreeParams>* kernel;
  NeuroTreeParams p;
  int64_t count;

  NeuroTreeParams operator[](int64_t member) const {
    NeuroTreeParams own = p;
    const int64_t rows = own.x.rows = own.grad.rows = p.x.rows / count;
    const int64_t trees = own.trees = p.trees / count, bytes = p.x.dtype == Dtype::kFloat64 ? 8 : 4;
    auto skip = [&]<class T>(T*& data, int64_t each) {
      if (data) data = reinterpret_cast<T*>(uintptr_t(data) + member * each * bytes);
    };
    const int64_t gates = trees * p.gates, values = (trees << p.depth) * p.outputs;
    skip(own.x.data, rows * p.x.row_stride), skip(own.grad.data, rows * p.grad.row_stride);
    skip(own.out, rows * (p.grad.data ? p.x.columns : p.outputs));
    skip(own.weight, gates * p.x.columns), skip(own.grad_weight, gates * p.x.columns);
    skip(own.bias, gates), skip(own.grad_bias, gates);
    skip(own.leaves, values), skip(own.grad_leaves, values);
    return own;
  }
};

// Threads take whole members while there is one for each, and share those that are left.
void by_member(const Members& members, const cpu::Threads& threads) {
  struct Shares {
    const Members& members;
    int64_t each;
  } const shares{members, members.count / threads.count};
  auto run_share = [](int64_t task, const void* context) {
    const auto& [all, each] = *static_cast<const Shares*>(context);
    for (int64_t m = task * each; m < (task + 1) * each; ++m) all.kernel(all[m], {1, nullptr});
  };
  if (shares.each)
    threads.count == 1 ? run_share(0, &shares) : threads.run(threads.count, run_share, &shares);
  for (int64_t m = shares.each * threads.count; m < members.count; ++m) {
    members.kernel(members[m], threads);
  }
}

// Keeps the contiguous parameters alive for as long as `p` points at them.
struct NeuroTree {
  Tensor weight, bias, leaves;
  NeuroTreeParams p;
  int64_t members;

  NeuroTree(const Tensor& x, const Tensor& w, const Tensor& b, const Tensor& l, int64_t members = 1)
      : weight(dense(w)), bias(dense(b)), leaves(dense(l)), p{matrix_of("x", x)}, members(members) {
    arithmetic_dtype("x", x);
    if (w.dim() != 3 || l.dim() != 3 || !w.numel() || !l.numel()) fail("unexpected parameters");
    p.trees = w.size(0), p.gates = w.size(1), p.outputs = l.size(2), p.depth = depth_of(l.size(1));
    const int64_t gates = p.gates == p.depth ? p.depth : l.size(1) - 1;
    check("weight", w, {p.trees, gates, p.x.columns}, x.scalar_type(), x);
    check("bias", b, {p.trees, gates}, x.scalar_type(), x);
    check("leaves", l, {p.trees, l.size(1), p.outputs}, x.scalar_type(), x);
    p.weight = weight.const_data_ptr();
    p.bias = bias.const_data_ptr();
    p.leaves = leaves.const_data_ptr();
  }

  int64_t n_kept() const { return round_up(p.x.rows, p.kTile) * p.trees * p.gates; }

  Tensor forward(const Tensor& x) {
    Tensor out = allocate(x, {x.size(0), p.outputs}, x.scalar_type());
    p.out = out.mutable_data_ptr();
    if (out.numel()) run_on_cpu(by_member, Members{cpu::active().neurotree, p, members});
    return out;
  }
};

// Under vmap, every tensor has a first dimension of members.
struct Stack {
  int64_t members;

  explicit Stack(const Tensor& x) : members(x.size(0)) {}

  Tensor joined(const Tensor& t) const {
    if (!members || t.dim() < 2 || t.size(0) != members) fail("unexpected stack: ", describe(t));
    return torch::stable::flatten(t, 0, 1);
  }

  Tensor apart(const Tensor& t) const {
    std::vector<int64_t> shape{members, t.size(0) / members};
    for (int64_t d = 1; d < t.dim(); ++d) shape.push_back(t.size(d));
    return torch::stable::view(t, shape);
  }

  NeuroTree call(const Tensor& rows, const Tensor& w, const Tensor& b, const Tensor& l) const {
    return {rows, joined(w), joined(b), joined(l), members};
  }
};

Tensor neurotree(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& leaves) {
  if (x.dim() != 3) return NeuroTree(x, weight, bias, leaves).forward(x);
  const Stack stack(x);
  const Tensor rows = stack.joined(x);
  return stack.apart(stack.call(rows, weight, bias, leaves).forward(rows));
}

// Also returns the gates, for the backward pass.
std::tuple<Tensor, Tensor> neurotree_keeping(const Tensor& x, const Tensor& weight,
                                             const Tensor& bias, const Tensor& leaves) {
  NeuroTree call(x, weight, bias, leaves);
  const Tensor kept = allocate(x, {call.n_kept()}, x.scalar_type());
  call.p.kept = kept.mutable_data_ptr();
  return {call.forward(x), kept};
}

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Gradients backward(NeuroTree call, const Tensor& grad, const Tensor& x, bool need_x,
                   const std::optional<Tensor>& kept) {
  NeuroTreeParams& p = call.p;
  check("grad", grad, {p.x.rows, p.outputs}, x.scalar_type(), x);
  p.grad = matrix_of("grad", grad);
  if (kept) {
    check("kept", *kept, {call.n_kept()}, x.scalar_type(), x);
    if (!kept->is_contiguous()) fail("kept must be contiguous");
    p.kept = const_cast<void*>(kept->const_data_ptr());
  }
  std::tuple grads{
      need_x ? gradient(grad, {p.x.rows, p.x.columns}, p.out) : gradient(grad, {0}, p.out),
      gradient(grad, {p.trees, p.gates, p.x.columns}, p.grad_weight),
      gradient(grad, {p.trees, p.gates}, p.grad_bias),
      gradient(grad, {p.trees, 1 << p.depth, p.outputs}, p.grad_leaves)};
  if (p.x.rows) run_on_cpu(by_member, Members{cpu::active().neurotree_backward, p, call.members});
  return grads;
}

Gradients neurotree_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                             const Tensor& bias, const Tensor& leaves, bool need_x,
                             const std::optional<Tensor>& kept) {
  if (x.dim() != 3) return backward({x, weight, bias, leaves}, grad, x, need_x, kept);
  const Stack stack(x);
  const Tensor rows = stack.joined(x);
  const auto [grad_x, grad_weight, grad_bias, grad_leaves] =
      backward(stack.call(rows, weight, bias, leaves), stack.joined(grad), rows, need_x, {});
  return {stack.apart(grad_x), stack.apart(grad_weight), stack.apart(grad_bias),
          stack.apart(grad_leaves)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def("_leaf_weights_cpu(Tensor node_weights) -> Tensor");
  m.def("_leaf_weights_backward_cpu(Tensor grad, Tensor node_weights) -> Tensor");
  m.def("_neurotree_cpu(Tensor x, Tensor weight, Tensor bias, Tensor leaves) -> Tensor");
  m.def(
      "_neurotree_keeping_cpu(Tensor x, Tensor weight, Tensor bias, Tensor leaves) -> (Tensor, "
      "Tensor)");
  m.def(
      "_neurotree_backward_cpu(Tensor grad, Tensor x, Tensor weight, Tensor bias, Tensor leaves, "
      "bool need_x, Tensor? kept=None) -> (Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) {
  m.impl("_leaf_weights_cpu", TORCH_BOX(&leaf_weights));
  m.impl("_leaf_weights_backward_cpu", TORCH_BOX(&leaf_weights_backward));
  m.impl("_neurotree_cpu", TORCH_BOX(&neurotree));
  m.impl("_neurotree_keeping_cpu", TORCH_BOX(&neurotree_keeping));
  m.impl("_neurotree_backward_cpu", TORCH_BOX(&neurotree_backward));
}

}  // namespace deeptlf
