// Runs one back end's kernels on calls that arrive on standard input. host.py is the other end.
//
// A call is a list of lines: "number NAME VALUE"; "array NAME BYTES" or "result NAME BYTES",
// followed by those bytes; and "run KERNEL 0". The answer is a line for each launch (the kernel and
// its blocks), an empty line, and the bytes of the results. Every array is its own allocation, with
// no byte to spare.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "core/tree_shap.h"

#ifdef DEEPTLF_ISA
#include "cpu/kernels.h"
#else
#include "cuda/runtime.cuh"
#endif

using namespace deeptlf;

namespace {

struct Array {
  void* data;
  int64_t bytes;

  template <class T>
  operator T*() const {
    return static_cast<T*>(data);
  }
  int32_t count(int item_bytes = 4) const { return bytes / item_bytes; }
};

// Whatever a call leaves out is zero or null.
std::map<std::string, int64_t> numbers;
std::map<std::string, Array> arrays;

#ifdef EMULATED
// The emulated build has no sanitizer, so each array ends at a page that cannot be touched.
constexpr int64_t kPage = 1 << 16;

void* reserve(int64_t bytes) {
  const int64_t size = round_up(bytes, kPage);
  void* pages = mmap(nullptr, size + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages, size, PROT_READ | PROT_WRITE);
  return static_cast<char*>(pages) + size - bytes;
}

void release(const Array& array) {
  const int64_t size = round_up(array.bytes, kPage);
  if (array.data) munmap(static_cast<char*>(array.data) + array.bytes - size, size + kPage);
}
#else
void* reserve(int64_t bytes) { return malloc(bytes); }
void release(const Array& array) { free(array.data); }
#endif

// Full of NaN, and of indices that are out of range.
Array& allocate(const std::string& name, int64_t bytes) {
  return arrays[name] = {bytes ? memset(reserve(bytes), 0xff, bytes) : nullptr, bytes};
}

Matrix matrix(const std::string& name) {
  return {arrays[name],
          Dtype(numbers[name + ".dtype"]),
          numbers[name + ".rows"],
          numbers[name + ".columns"],
          numbers[name + ".row_stride"],
          numbers[name + ".column_stride"]};
}

ForestView forest(const std::string& prefix = "") {
  return {.groups = arrays[prefix + "groups"],
          .slots = arrays[prefix + "slots"],
          .tests = arrays[prefix + "tests"],
          .sets = arrays[prefix + "sets"],
          .entry_start = arrays[prefix + "entry_start"],
          .entries = arrays[prefix + "entries"],
          .cuts = arrays[prefix + "cuts"],
          .missing = arrays[prefix + "missing"],
          .n_nodes = int32_t(numbers[prefix + "n_nodes"]),
          .n_features = int32_t(numbers[prefix + "n_features"]),
          .n_groups = arrays[prefix + "groups"].count(16),
          .n_cuts = arrays[prefix + "cuts"].count(8),
          .n_slots = arrays[prefix + "slots"].count(),
          .n_set_words = arrays[prefix + "sets"].count(),
          .n_entries = arrays[prefix + "entries"].count(),
          .keeps_float64 = bool(numbers[prefix + "keeps_float64"])};
}

TreesView trees(const std::string& prefix = "") {
  const Array& start = arrays[prefix + "tree_start"];
  return {start, arrays[prefix + "links"], start.count() - 1,
          int32_t(numbers[prefix + "max_nodes"]), int32_t(numbers[prefix + "max_depth"])};
}

#ifdef DEEPTLF_ISA
namespace backend = cpu::DEEPTLF_ISA;

// Work is divided as it would be among threads, and done in turn.
cpu::Threads context() {
  return {numbers["multiprocessors"], [](int64_t n, auto task, const void* argument) {
            for (int64_t i = 0; i < n; ++i) task(i, argument);
          }};
}

int64_t soft_forest_workspace(const SoftForestParams&, bool) { return 0; }
int64_t hard_forest_workspace(const HardForestParams&) { return 0; }
int64_t tree_shap_workspace(const TreeShapParams&) { return 0; }

Span span(const std::string& name) {
  return {numbers[name + ".start"], numbers[name + ".stride"], numbers[name + ".first"],
          numbers[name + ".width"]};
}

// The names of step k begin with "k.".
void run_program() {
  std::vector<Step> steps;
  for (int k = 0; k < numbers["n_steps"]; ++k) {
    const std::string s = std::to_string(k) + ".";
    steps.push_back({StepKind(numbers[s + "kind"]), span(s + "source"), span(s + "out"),
                     numbers[s + "size"], numbers[s + "number"], arrays[s + "weight"],
                     arrays[s + "bias"], arrays[s + "indices"], forest(s), trees(s)});
  }
  backend::program({matrix("x"), Dtype(numbers["dtype"]), steps.data(), numbers["n_steps"],
                    numbers["outputs"], arrays["out"]},
                   context());
}

#ifdef EMULATED
void run_soft_trees(const std::string& kernel, bool backward) {
  const int depth = int(numbers["depth"]);
  if (kernel.starts_with("leaf_weights")) {
    const LeafWeightsParams p{matrix("x"), matrix("grad"), depth, arrays["out"]};
    return (backward ? backend::leaf_weights_backward : backend::leaf_weights)(p, context());
  }
  const NeuroTreeParams p{.x = matrix("x"),
                          .grad = matrix("grad"),
                          .weight = arrays["weight"],
                          .bias = arrays["bias"],
                          .leaves = arrays["leaves"],
                          .trees = numbers["trees"],
                          .gates = numbers["gates"],
                          .outputs = numbers["outputs"],
                          .depth = depth,
                          .out = arrays["out"],
                          .grad_weight = arrays["grad_weight"],
                          .grad_bias = arrays["grad_bias"],
                          .grad_leaves = arrays["grad_leaves"]};
  (backward ? backend::neurotree_backward : backend::neurotree)(p, context());
}
#endif
#else
namespace backend = cuda;
using cuda::hard_forest_workspace, cuda::soft_forest_workspace, cuda::tree_shap_workspace;

cuda::Stream context() {
  cuda::host::limits = {int(numbers["multiprocessors"]), int(numbers["shared_bytes"])};
  cuda::host::max_blocks = numbers["max_blocks"];
  cuda::host::reversed = numbers["reversed"];
  return nullptr;
}
#endif

void run(const std::string& kernel) {
  const auto where = context();
  const bool backward = kernel.ends_with("_backward");
  const Dtype dtype = Dtype(numbers["dtype"]);
  if (kernel == "encode") {
    backend::encode({matrix("x"), forest(), arrays["out"]}, where);
  } else if (kernel == "unpack") {
    backend::unpack({matrix("words"), numbers["n_nodes"], int(numbers["element_size"]),
                     uint64_t(numbers["one"]), arrays["out"]},
                    where);
  } else if (kernel.starts_with("tree_linear")) {
    TreeLinearParams p{.x = matrix("x"),
                       .forest = forest(),
                       .dtype = dtype,
                       .outputs = numbers["outputs"],
                       .weight = arrays["weight"],
                       .bias = arrays["bias"],
                       .grad = matrix("grad"),
                       .table = arrays["table"],
                       .out = arrays["out"]};
    const int64_t cells = TableShape(p.forest, p.outputs).size();
    if (!p.table) p.table = allocate("table", cells * (dtype == Dtype::kFloat64 ? 8 : 4));
    (backward ? backend::tree_linear_backward : backend::tree_linear)(p, where);
  } else if (kernel.starts_with("soft_forest")) {
    SoftForestParams p{.x = matrix("x"),
                       .grad = matrix("grad"),
                       .forest = forest(),
                       .trees = trees(),
                       .dtype = dtype,
                       .outputs = numbers["outputs"],
                       .threshold = arrays["threshold"],
                       .sharpness = arrays["sharpness"],
                       .leaves = arrays["leaves"],
                       .tree_output = arrays["tree_output"],
                       .out = arrays["out"],
                       .grad_threshold = arrays["grad_threshold"],
                       .grad_sharpness = arrays["grad_sharpness"],
                       .grad_leaves = arrays["grad_leaves"]};
    p.workspace = allocate("workspace", soft_forest_workspace(p, backward));
    (backward ? backend::soft_forest_backward : backend::soft_forest)(p, where);
  } else if (kernel.starts_with("hard_forest") || kernel == "leaf_index") {
    HardForestParams p{.x = matrix("x"),
                       .forest = forest(),
                       .trees = trees(),
                       .threshold = arrays["threshold"],
                       .dtype = dtype,
                       .outputs = numbers["outputs"],
                       .leaves = arrays["leaves"],
                       .bias = arrays["bias"],
                       .grad = arrays["grad"],
                       .tree_output = arrays["tree_output"],
                       .out = arrays["out"]};
    p.workspace = allocate("workspace", hard_forest_workspace(p));
    const auto sum = backward ? backend::hard_forest_backward : backend::hard_forest;
    (kernel == "leaf_index" ? backend::leaf_index : sum)(p, where);
  } else if (kernel == "tree_shap") {
    TreeShapParams p{.x = matrix("x"),
                     .background = matrix("background"),
                     .forest = forest(),
                     .trees = trees(),
                     .dtype = dtype,
                     .outputs = numbers["outputs"],
                     .players = numbers["x.columns"],
                     .leaves = arrays["leaves"],
                     .cover = arrays["cover"],
                     .bias = arrays["bias"],
                     .tree_output = arrays["tree_output"],
                     .player = arrays["player"],
                     .pairs = bool(numbers["pairs"]),
                     .out = arrays["out"]};
    p.workspace = allocate("workspace", tree_shap_workspace(p));
    backend::tree_shap(p, where);
  } else {
#ifdef EMULATED
    if (kernel != "program") return run_soft_trees(kernel, backward);
#endif
#ifdef DEEPTLF_ISA
    run_program();
#else
    cuda::host::commit_fault(numbers["fault"], arrays["out"]);
#endif
  }
}

}  // namespace

int main() {
  std::vector<Array> results;
  char verb[32], name[32];
  for (long long value; scanf("%31s %31s %lld", verb, name, &value) == 3 && getchar();) {
    if (!strcmp(verb, "number")) {
      numbers[name] = value;
    } else if (strcmp(verb, "run")) {
      const Array& array = allocate(name, value);
      if (value && !fread(array.data, value, 1, stdin)) return 1;
      if (value && !strcmp(verb, "result")) results.push_back(array);
    } else {
      run(name);
      putchar('\n');
      for (const Array& result : results) fwrite(result.data, 1, result.bytes, stdout);
      fflush(stdout);
      for (const auto& entry : arrays) release(entry.second);
      arrays.clear(), numbers.clear(), results.clear();
    }
  }
}
