// _native.Derived: CatBoost's derived columns, from the arrays that deeptlf_runtime/derived.py
// defines and checks. A block of rows goes through one table at a time. It holds few distinct keys,
// and each of those is hashed and looked up once.
#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "core/label_hash.h"
#include "cpu/threads.h"
#include "python/arrays.h"

namespace deeptlf {
namespace {

constexpr uint64_t kMultiplier = 0x4906BA494954CB65, kTableSalt = 0x9E3779B97F4A7C15;
enum Reads { kLabel, kLabelIs, kAbove, kAboveOrMissing };

class Derived {
  static constexpr int64_t kBlock = 1 << 14;
  using Code = uint16_t;  // of a distinct outcome or key within a block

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

  // A part's distinct outcomes in a block, and the one that each row has.
  struct Outcomes {
    const int32_t* values;
    int64_t count;
    const Code* of_row;
  };

  // One thread's memory.
  struct Work {
    std::vector<Outcomes> parts;
    std::vector<int32_t> labels;
    std::vector<Code> codes, seen, key_of_row, first_row;
    std::vector<int64_t> start;
    std::vector<float> value;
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
      int64_t& needed = parts_.back().reads <= kLabelIs ? n_labelled_ : n_features_;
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
    const int64_t n = lesser(threads, ceil_div(rows * n_columns_, 1 << 17));
    auto task = [&](int64_t part) {
      const int64_t begin = rows * part / n, end = rows * (part + 1) / n;
      const size_t block = lesser(end - begin, kBlock);
      Work work{.labels = std::vector<int32_t>(n_labelled_ * block),
                .codes = std::vector<Code>((n_labelled_ + parts_.size()) * block),
                .key_of_row = std::vector<Code>(block),
                .first_row = std::vector<Code>(block),
                .start = std::vector<int64_t>(block),
                .value = std::vector<float>(block)};
      for (int64_t row = begin; row < end; row += block) {
        const int64_t count = lesser<int64_t>(block, end - row);
        read_parts(values + row, labels + row, rows, count, missing, work);
        for (const Table& table : tables_) {
          fill_columns(table, count, values + own * rows + row, rows, work);
        }
      }
    };
    const py::gil_scoped_release unlocked;
    cpu::own_threads(n).run(
        n, [](int64_t i, const void* f) { (*static_cast<const decltype(task)*>(f))(i); }, &task);
  }

 private:
  void read_parts(const float* x, const int32_t* labels, int64_t stride, int64_t rows,
                  float missing, Work& work) const {
    static constexpr int32_t kNoYes[] = {0, 1};
    Code* __restrict code = work.codes.data() + n_labelled_ * rows;
    work.parts.clear();
    for (const Part& part : parts_) {
      const int64_t at = part.column * stride;
      work.parts.push_back({kNoYes, 2, code});
      if (part.reads == kLabel) {
        work.parts.back() = number_labels(labels + at, rows, part.column * rows, work);
      } else if (part.reads == kLabelIs) {
        for (int64_t r = 0; r < rows; ++r) code[r] = labels[at + r] == part.operand;
      } else {
        const double border = part.operand;
        const bool gaps_above = part.reads == kAboveOrMissing;
        for (int64_t r = 0; r < rows; ++r) {
          const float value = x[at + r];
          const bool gap = (value != value) | (value == missing);
          code[r] = (gap & gaps_above) | (!gap & (value > border));
        }
      }
      code += rows;
    }
  }

  // Labels that collide here may get several numbers, which costs only a further look-up.
  static Outcomes number_labels(const int32_t* labels, int64_t rows, int64_t at, Work& work) {
    int32_t *values = work.labels.data() + at, count = 1;
    Code* code = work.codes.data() + at;
    const uint32_t mask = std::bit_ceil(uint32_t(4 * rows)) - 1;
    work.seen.assign(mask + 1, 0);
    values[0] = labels[0], code[0] = 0;
    for (int64_t r = 1; r < rows; ++r) {
      Code& known = work.seen[labels[r] & mask];
      if (values[known] != labels[r]) values[known = count++] = labels[r];
      code[r] = known;
    }
    return {values, count, code};
  }

  // Gives each row the number of its key, and each key its first row. Returns the count of keys.
  static int64_t number_keys(const Table& table, int64_t rows, Work& work) {
    Code* __restrict key = work.key_of_row.data(), * __restrict first = work.first_row.data();
    double possible = 1;
    for (const int32_t part : table.parts) possible *= work.parts[part].count;
    if (possible > 4 * rows) {
      std::iota(key, key + rows, 0), std::iota(first, first + rows, 0);
      return rows;
    }
    std::fill_n(key, rows, 0);
    for (const int32_t part : table.parts) {
      const Code radix = work.parts[part].count, *__restrict code = work.parts[part].of_row;
      for (int64_t r = 0; r < rows; ++r) key[r] = key[r] * radix + code[r];
    }
    work.seen.assign(size_t(possible), kBlock);
    Code* __restrict seen = work.seen.data(), count = 0;
#pragma GCC unroll 4
    for (int64_t r = 0; r < rows; ++r) {
      Code number = seen[key[r]];
      if (number == kBlock) [[unlikely]] {
        first[number = seen[key[r]] = count++] = r;
      }
      key[r] = number;
    }
    return count;
  }

  // Where in `counts` the entry for a row's key starts.
  int64_t look_up(const Table& table, int64_t row, const Work& work) const {
    uint64_t key = 0;
    for (const int32_t part : table.parts) {
      const Outcomes& found = work.parts[part];
      key = kMultiplier * (key + kMultiplier * uint64_t(found.values[found.of_row[row]]));
    }
    key += (&table - tables_.data()) * kTableSalt;
    const uint64_t top = key >> shift_, *at = keys_ + first_[top];
    if (*at < key) [[unlikely]] {
      at = std::lower_bound(at, keys_ + (top + 1 < first_.size() ? first_[top + 1] : n_keys_ - 1),
                            key);
    }
    return *at == key ? key_row_[at - keys_] : table.rest;
  }

  void fill_columns(const Table& table, int64_t rows, float* out, int64_t stride,
                    Work& work) const {
    const int64_t n_keys = number_keys(table, rows, work);
    int64_t* start = work.start.data();
    for (int64_t k = 0; k < n_keys; ++k) start[k] = look_up(table, work.first_row[k], work);
    for (const Column c : table.columns) {
      float* __restrict value = work.value.data(), * __restrict own = out + c.place * stride;
      for (int64_t k = 0; k < n_keys; ++k) {
        const float count = counts_[lesser(start[k] + c.slot + 1, n_counts_ - 1)];
        value[k] = ((count + c.a) / (counts_[start[k]] + c.b) + c.shift) * c.scale;
      }
      const Code* key = work.key_of_row.data();
#pragma GCC unroll 8
      for (int64_t r = 0; r < rows; ++r) own[r] = value[key[r]];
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
