// _native.TreeShap: one game on one forest, which keeps the kernel's preparation between calls.
#include <atomic>
#include <chrono>
#include <thread>

#include "core/tree_shap.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "python/forest.h"

namespace deeptlf {
namespace {

// Lets Python's signal handlers and a progress function run while a kernel works. Only the calling
// thread enters Python, and an exception there stops the others.
class Interruptions {
  using Clock = std::chrono::steady_clock;
  static constexpr auto kInterval = std::chrono::milliseconds(100);

 public:
  explicit Interruptions(const py::object& progress) : progress_(progress) {}

  StopCheck check() {
    return {[](void* self, double done) { return static_cast<Interruptions*>(self)->ask(done); },
            this};
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  bool ask(double done) {
    if (stopped_ || std::this_thread::get_id() != caller_ || Clock::now() < next_) return stopped_;
    const py::gil_scoped_acquire gil;
    try {
      if (PyErr_CheckSignals()) throw py::error_already_set();
      progress_(done);
    } catch (...) {
      error_ = std::current_exception(), stopped_ = true;
    }
    next_ = Clock::now() + kInterval;
    return stopped_;
  }

  const py::object& progress_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kInterval;
  std::atomic<bool> stopped_ = false;
  std::exception_ptr error_;
};

class TreeShap {
 public:
  TreeShap(const py::object& forest, const py::array& leaves, const py::array& bias,
           const py::object& tree_output, const py::object& player, int64_t players,
           const py::object& cover, const py::object& background, bool pairs)
      : held_(py::make_tuple(forest, leaves, bias, tree_output, player, cover, background)) {
    const NativeForest& views = forest.cast<const NativeForest&>();
    p_.forest = views.forest, p_.trees = views.trees, p_.dtype = dtype_of("leaves", leaves);
    p_.outputs = bias.size(), p_.players = players, p_.pairs = pairs;
    p_.tree_output = data_of<int32_t>("tree_output", tree_output, p_.trees.n_trees);
    p_.player = data_of<int32_t>("player", player, p_.forest.n_features);
    const int64_t n_leaves = int64_t(p_.forest.n_nodes) + p_.trees.n_trees;
    p_.leaves = floats("leaves", leaves, n_leaves * p_.width());
    p_.bias = floats("bias", bias, p_.outputs), p_.cover = floats("cover", cover, n_leaves);
    if (!background.is_none()) {
      if (!py::isinstance<py::array>(background)) throw py::type_error("background is no array");
      p_.background = matrix_of("background", background, p_.forest.n_features);
    }
    if (p_.outputs < 1 || players < 1 || players >= 1 << 30 ||
        (p_.cover ? !background.is_none() : pairs || !p_.background.rows)) {
      throw py::value_error("give outputs, players, and either cover or background rows");
    }
  }

  void run(const py::array& x, py::array out, const py::object& progress, int64_t threads,
           bool keep) {
    TreeShapParams p = p_;
    p.x = matrix_of("x", x, p.forest.n_features);
    if (!floats("out", out, p.x.rows * p.outputs * p.per_output())) return;
    p.out = out.mutable_data();

    // Other threads may be running this object, so its own fields change only under the GIL.
    const cpu::Kernels& kernels = cpu::active();
    std::shared_ptr<const void> prepared = &kernels == prepared_by_ ? prepared_ : nullptr;
    Interruptions interruptions(progress);
    p.prepared = keep || prepared ? &prepared : nullptr, p.stopped = interruptions.check();
    {
      const py::gil_scoped_release released;
      kernels.tree_shap(p, cpu::own_threads(greater<int64_t>(threads, 1)));
    }
    if (prepared) prepared_ = prepared, prepared_by_ = &kernels;
    interruptions.rethrow();
  }

 private:
  const void* floats(const char* name, const py::handle& values, int64_t count) const {
    if (p_.dtype == Dtype::kFloat32) return data_of<float>(name, values, count);
    return data_of<double>(name, values, count);
  }

  py::tuple held_;
  TreeShapParams p_{};
  std::shared_ptr<const void> prepared_;
  const cpu::Kernels* prepared_by_ = nullptr;
};

}  // namespace

void add_tree_shap(py::module_& module) {
  using py::arg, py::object;
  py::class_<TreeShap>(module, "TreeShap")
      .def(py::init<const object&, const py::array&, const py::array&, const object&, const object&,
                    int64_t, const object&, const object&, bool>(),
           arg("forest"), arg("leaves"), arg("bias"), arg("tree_output"), arg("player"),
           arg("players"), arg("cover"), arg("background"), arg("pairs"))
      .def("run", &TreeShap::run, arg("x"), arg("out"), arg("progress"), arg("threads"),
           arg("keep"));
}

}  // namespace deeptlf
