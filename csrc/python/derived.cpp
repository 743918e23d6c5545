// _native.Derived: CatBoost's derived columns, from the arrays that deeptlf_runtime/derived.py
// defines and checks. A block of rows goes through one table at a time.
#include <algorithm>
#include <bit>
#include <vector>

#include "core/label_hash.h"
#include "cpu/threads.h"
#include "python/arrays.h"

namespace deeptlf {
namespace {

constexpr uint64_t kMultiplier = 0x4906BA494954CB65, kTableSalt = 0x9E3779B97F4A7C15;
enum Reads { kLabel, kLabelIs, kAbove, kAboveOrMissing };

class Derived {
  static constexpr int64_t kBlock = 256;

  struct Part {
    int64_t column, reads;
    double operand;
  };

  struct Column {
    int64_t place, slot;
    float a, b, shift, scale;
  };

  struct Table {
    std::vector<int32_t> parts;
    std::vector<Column> columns;
    int64_t rest;
  };

 public:
  // A part's `column` counts the labelled columns if it reads a label.
  Derived(const py::dict& from, const py::array& part_column) : owner_(from) {
    auto size = [&](const char* name) { return int64_t(py::len(from[name])); };
    const int64_t n_parts = size("parts"), n_tables = size("table_rest");
    const int64_t longest = from["table_parts"].cast<py::array>().shape(1);
    n_keys_ = size("keys"), n_counts_ = size("counts"), n_columns_ = size("column_table");
    keys_ = data_of<uint64_t>("keys", from["keys"], n_keys_);
    key_row_ = data_of<int64_t>("key_row", from["key_row"], n_keys_);
    counts_ = data_of<float>("counts", from["counts"], n_counts_);

    const double* part = data_of<double>("parts", from["parts"], 3 * n_parts);
    const int64_t* column = data_of<int64_t>("part_column", part_column, n_parts);
    for (int64_t i = 0; i < n_parts; ++i, part += 3) {
      parts_.push_back({column[i], int64_t(part[1]), part[2]});
      int64_t& needed = part[1] <= kLabelIs ? n_labelled_ : n_features_;
      needed = greater(needed, column[i] + 1);
    }
    const auto* listed = data_of<int32_t>("parts", from["table_parts"], n_tables * longest);
    const auto* rest = data_of<int64_t>("table_rest", from["table_rest"], n_tables);
    tables_.resize(n_tables);
    for (int64_t t = 0; t < n_tables; ++t) {
      tables_[t].rest = rest[t];
      for (int64_t i = 0; i < longest; ++i, ++listed) {
        if (*listed) tables_[t].parts.push_back(*listed - 1);
      }
    }
    const int64_t n = n_columns_;
    const auto* table = data_of<int32_t>("column_table", from["column_table"], n);
    const auto* slot = data_of<int32_t>("column_slot", from["column_slot"], n);
    const float* f = data_of<float>("formula", from["formula"], 4 * n);
    for (int64_t c = 0; c < n; ++c) {
      tables_.at(table[c]).columns.push_back(
          {c, slot[c], f[c], f[n + c], f[2 * n + c], f[3 * n + c]});
    }

    // The first key at or after each value of the top bits. For most keys that saves the search.
    const int bits = std::bit_width(uint64_t(n_keys_)) + 2;
    shift_ = 64 - bits;
    first_.resize(1ull << bits);
    for (int64_t top = 0, at = 0; top < std::ssize(first_); ++top) {
      while (at < n_keys_ - 1 && int64_t(keys_[at] >> shift_) < top) ++at;
      first_[top] = uint32_t(at);
    }
  }

  // Fills the last rows of float32 x[columns, rows] from the first, and from hashes[labelled,
  // rows].
  void fill(py::array x, const py::array& hashes, float missing, int64_t threads) const {
    const int64_t rows = x.shape(1), own = x.shape(0) - n_columns_;
    if (own < n_features_) throw py::value_error("x has too few columns");
    data_of<float>("x", x, x.size());
    const int32_t* labels = data_of<int32_t>("hashes", hashes, n_labelled_ * rows);
    float* values = static_cast<float*>(x.mutable_data());
    const int64_t n = lesser(threads, ceil_div(rows, 8 * kBlock)), block = lesser(rows, kBlock);
    auto task = [&](int64_t part) {
      std::vector<uint64_t> found((parts_.size() + 1) * block);
      for (int64_t row = rows * part / n, end = rows * (part + 1) / n; row < end; row += block) {
        const int64_t count = lesser(block, end - row);
        read_parts(values + row, labels + row, rows, count, missing, found.data());
        for (const Table& table : tables_) {
          look_up(table, found.data(), count, values + own * rows + row, rows);
        }
      }
    };
    const py::gil_scoped_release unlocked;
    cpu::own_threads(n).run(
        n, [](int64_t i, const void* f) { (*static_cast<const decltype(task)*>(f))(i); }, &task);
  }

 private:
  // found[part][row]: what each part adds to a key.
  void read_parts(const float* x, const int32_t* labels, int64_t stride, int64_t rows,
                  float missing, uint64_t* found) const {
    for (const Part& part : parts_) {
      const int64_t at = part.column * stride;
      for (int64_t r = 0; r < rows; ++r) {
        int64_t outcome;
        if (part.reads <= kLabelIs) {
          outcome = part.reads == kLabel ? labels[at + r] : labels[at + r] == part.operand;
        } else {
          const float value = x[at + r];
          const bool gap = value != value || value == missing;
          outcome = gap ? part.reads == kAboveOrMissing : value > part.operand;
        }
        *found++ = kMultiplier * uint64_t(outcome);
      }
    }
  }

  void look_up(const Table& table, uint64_t* found, int64_t rows, float* out,
               int64_t stride) const {
    uint64_t* __restrict key = found + parts_.size() * rows;
    std::fill_n(key, rows, 0);
    for (const int32_t part : table.parts) {
      for (int64_t r = 0; r < rows; ++r) key[r] = kMultiplier * (key[r] + found[part * rows + r]);
    }
    const uint64_t salt = (&table - tables_.data()) * kTableSalt;
    int64_t start[kBlock];
    float total[kBlock], count[kBlock];
    for (int64_t r = 0; r < rows; ++r) {
      const uint64_t wanted = key[r] + salt, top = wanted >> shift_;
      const uint64_t* at = keys_ + first_[top];
      if (*at < wanted) [[unlikely]] {
        const int64_t end = top + 1 < first_.size() ? first_[top + 1] : n_keys_ - 1;
        at = std::lower_bound(at, keys_ + end, wanted);
      }
      const int64_t row = key_row_[at - keys_];
      start[r] = *at == wanted ? row : table.rest;
      total[r] = counts_[start[r]];
    }
    int64_t slot = -1;
    for (const Column c : table.columns) {
      for (int64_t r = 0; c.slot != slot && r < rows; ++r) {
        count[r] = counts_[lesser(start[r] + c.slot + 1, n_counts_ - 1)];
      }
      slot = c.slot;
      float* own = out + c.place * stride;
      for (int64_t r = 0; r < rows; ++r) {
        own[r] = ((count[r] + c.a) / (total[r] + c.b) + c.shift) * c.scale;
      }
    }
  }

  py::object owner_;
  const uint64_t* keys_;
  const int64_t* key_row_;
  const float* counts_;
  int64_t n_keys_, n_counts_, n_columns_, n_features_ = 0, n_labelled_ = 0;
  int shift_;
  std::vector<uint32_t> first_;
  std::vector<Part> parts_;
  std::vector<Table> tables_;
};

}  // namespace

void add_derived(py::module_& module) {
  module.def("label_hash", label_hash);
  py::class_<Derived>(module, "Derived")
      .def(py::init<const py::dict&, const py::array&>())
      .def("fill", &Derived::fill);
}

}  // namespace deeptlf
