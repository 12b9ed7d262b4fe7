// The kernels that a program's steps name, and the binding that makes and runs a program.
#include <pybind11/stl.h>

#include <utility>

#include "cpu/activations.h"
#include "cpu/anderson.h"
#include "cpu/embeddings.h"
#include "cpu/first_rows.h"
#include "cpu/gelu.h"
#include "cpu/norm.h"
#include "cpu/pooling.h"
#include "cpu/program.h"
#include "cpu/rotary.h"
#include "cpu/step.h"
#include "python/buffers.h"

namespace imkern::cpu {
namespace {

using namespace python;
using Floats = Matrix<float>;

// Each reads its operands and results by their names in imkern/runtime/engine/operations.py.
// bind_packed.cpp adds products and attention.
void name_kernels(std::map<std::string, StepKernel>& k) {
#define IMKERN_STEP(name) k[#name] = [](Threads t, Operand a)
  IMKERN_STEP(cast) {  // from fp32 to fp32, so it copies
    const Floats x = a["x"], y = a["y"];
    parallel_rows(t, x.rows, x.cols, [&](int64_t row) { std::copy_n(x[row], x.cols, y[row]); });
  };
  IMKERN_STEP(embed) {
    std::array<Lookup, 3> lookups{};
    for (size_t i = 0; i < a["lookups"].size(); ++i)
      lookups.at(i) = {a["lookups"].item(i)["table"], a["lookups"].item(i)["rows"]};
    embed(t, a["start"], lookups, a["y"]);
  };
  IMKERN_STEP(angles) {
    angles(t, a["positions"], a["frequencies"], a["factor"].number(), a["rotary"]);
  };
  IMKERN_STEP(layer_norm) {
    add_norm<float>(t, {a["x"], a["skip"]}, a["norm"], {a["y"], a["y"]}, {});
  };
  IMKERN_STEP(normalize) { normalize(t, a["x"], a["y"]); };
  IMKERN_STEP(neighbours) {
    neighbours(t, a["x"], a["sequences"], a["places"], a["radius"].number(), a["y"]);
  };
  IMKERN_STEP(pool) {
    const Floats x = a["x"], y = a["y"];
    for (size_t i = 0; i < a["modes"].size(); ++i)
      pool(t, x, a["sequences"], a["skipped"], a["modes"].item(i).name(),
           y.block(0, i * x.cols, y.rows, x.cols));
  };
  IMKERN_STEP(first_rows) { first_rows<float>(t, a["x"], a["sequences"], a["y"]); };
  IMKERN_STEP(rotate) { rotate<float>(t, a["into"], a["rotary"], a["sign"].number()); };
  IMKERN_STEP(activate) { activate<float>(t, a["z"], a["name"].name(), a["m"]); };
  IMKERN_STEP(add_norm) { add_norm<float>(t, a["s"], a["norm"], a["y"], a["normed"]); };
  IMKERN_STEP(pre_norm) {
    pre_norm<float>(t, {a["skip"], a["branch"]}, a["norm"], a["y"], a["normed"]);
  };
  IMKERN_STEP(explicit_step) { explicit_step<float>(t, a["y"], a["x"], a["field"], a["after"]); };
  IMKERN_STEP(history){};  // which only takes room
  IMKERN_STEP(anderson_step) {
    const Operand history = a["into"];
    anderson_step<float>(t, a["h"]["state"], a["x"], a["y"], a["field"],
                         {history["r"], history["z"], history["gram"]}, a["number"].number(),
                         a["tol"].number(), a["sequences"], a["after"]["state"], &a.call.converged);
  };
  IMKERN_STEP(attention_vjp) {
    attention_vjp<float>(t, a["qkv"], a["dcontext"], a["heads"], a["dqkv"], a["heads"]["relative"]);
  };
  IMKERN_STEP(gelu_vjp) { gelu_vjp<float>(t, a["z"], a["dm"], a["dz"]); };
  IMKERN_STEP(activate_vjp) { activate_vjp<float>(t, a["z"], a["dm"], a["name"].name(), a["dz"]); };
  IMKERN_STEP(add_norm_vjp) { add_norm_vjp<float>(t, a["normed"], a["dy"], a["norm"], a["ds"]); };
  IMKERN_STEP(pre_norm_vjp) { pre_norm_vjp<float>(t, a["normed"], a["dy"], a["norm"], a["ds"]); };
  IMKERN_STEP(residual) {
    residual<float>(t, a["s"], a["h"], a["x"], a["norm"], a["field"], a["residual"], a["normed"],
                    a["ds"]);
  };
  IMKERN_STEP(bare_residual) {
    const Operand out = a["residual"];
    bare_residual<float>(t, a["y"], a["h"], a["x"], a["field"], {out["r"], a["r"]}, out["squares"]);
  };
  IMKERN_STEP(fixed_step) {
    fixed_step<float>(t, a["h"]["state"], a["r"], a["dh"], a["field"], a["lr"].number(),
                      a["after"]);
  };
  IMKERN_STEP(polyak_step) {
    polyak_step<float>(t, a["h"]["state"], a["residual"], a["dh"], a["field"], a["lr"].number(),
                       a["sequences"], a["after"], a["step"]);
  };
#undef IMKERN_STEP
}

// It checks that buffers lie within the memory of a call. That a step's shapes agree with each
// other is the plan's to check, and that indices lie within their tables the caller's.
//
// A request goes in parts, which `cuts` gives as numbers of texts. Each of `teams` teams of threads
// takes one part after another through all the steps.
class Program {
 public:
  using Cuts = std::vector<int64_t>;

  // Array 0 of a call holds the offsets of its texts, and `arrays` describes the others. A band
  // has at most about `band_rows` rows and at least half as many. 0 means that there are no bands.
  Program(const py::list& steps, std::vector<Buffer> arrays, uint16_t band_rows,
          uint16_t fused_rows)
      : arrays_(std::move(arrays)), band_rows_(band_rows), fused_rows_(fused_rows) {
    require(fused_rows > 0, "rows in a fusion");
    for (const py::handle step : steps) {
      const auto [name, arguments, exit, chain_end, fusion_end] =
          step.cast<std::tuple<std::string, py::dict, size_t, size_t, size_t>>();
      require(step_kernels().count(name) && exit > steps_.size() &&
                  std::max(chain_end, fusion_end) <= steps.size(),
              "known steps, in order");
      steps_.push_back({step_kernels()[name], read(arguments), exit, chain_end, fusion_end});
    }
    // With no rows, a step only converts its arguments.
    int64_t zero = 0;
    const std::vector<void*> nothing(arrays_.size() + 1, &zero);
    float* const none = reinterpret_cast<float*>(&zero);
    const Call empty{{}, {}, {none, none, none}, nothing.data()};
    for (const Step& step : steps_) step.kernel({1}, {step.arguments, empty});
  }

  // In floats, with a cache line to spare for alignment.
  int64_t workspace_size(const py::buffer& offsets, const Cuts& cuts, int teams,
                         int threads) const {
    Buffers held;
    return size(largest_part(read_offsets(held, offsets, cuts), cuts), teams, threads);
  }

  void run(const py::buffer& offsets, const Cuts& cuts, int teams, int threads,
           const std::vector<py::buffer>& arrays, const py::buffer& workspace) const {
    const Request request = read(offsets, cuts, teams, threads, arrays, workspace);
    const py::gil_scoped_release unlocked;
    std::atomic<size_t> next = 1;
    Team::gather(threads, std::min(teams, threads), [&](Team& team, int number) {
      const Threads own{int(ceil_div(threads, teams)), &team};
      for (size_t i; (i = next++) < cuts.size();)
        run_part(own, request, cuts[i - 1], cuts[i], number);
    });
  }

  // Runs on one thread, and returns the seconds of each step.
  std::vector<double> profile(const py::buffer& offsets, const Cuts& cuts,
                              const std::vector<py::buffer>& arrays,
                              const py::buffer& workspace) const {
    const Request request = read(offsets, cuts, 1, 1, arrays, workspace);
    std::vector<double> seconds(steps_.size());
    for (size_t i = 1; i < cuts.size(); ++i)
      run_part({1}, request, cuts[i - 1], cuts[i], 0, seconds.data());
    return seconds;
  }

 private:
  using Sizes = std::array<int64_t, 3>;  // by Rows

  struct Request {
    Buffers held;
    const int64_t* ends;
    std::vector<char*> arrays;
    Sizes largest;
    float *scratch, *workspace;  // of the threads, and of the teams
  };

  static const int64_t* read_offsets(Buffers& held, const py::buffer& offsets, const Cuts& cuts) {
    const auto given = held.contiguous<const int64_t>(offsets, 1);
    const int64_t *const ends = given.data, texts = given.cols - 1;
    require(ends[0] == 0 && std::is_sorted(ends, ends + texts + 1) && ends[texts] <= INT32_MAX,
            "offsets that rise from 0");
    require(!cuts.empty() && cuts[0] == 0 && cuts.back() == texts &&
                std::is_sorted(cuts.begin(), cuts.end()),
            "cuts that rise from 0 to the number of texts");
    return ends;
  }

  Request read(const py::buffer& offsets, const Cuts& cuts, int teams, int threads,
               const std::vector<py::buffer>& arrays, const py::buffer& workspace) const {
    require(arrays.size() == arrays_.size(), "each of a program's arrays");
    Request r;
    r.ends = read_offsets(r.held, offsets, cuts), r.largest = largest_part(r.ends, cuts);
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Buffer& b = arrays_[i];
      const int64_t least = b.stride * (b.rows == kTexts ? cuts.back() : r.ends[cuts.back()]);
      r.arrays.push_back(b.is_index()
                             ? (char*)r.held.contiguous<const int64_t>(arrays[i], least).data
                             : (char*)r.held.contiguous<float>(arrays[i], least).data);
    }
    r.scratch = on_line(r.held.contiguous<float>(workspace, size(r.largest, teams, threads)).data);
    r.workspace = r.scratch + threads * band_size();
    return r;
  }

  static Sizes largest_part(const int64_t* ends, const Cuts& cuts) {
    int64_t tokens = 0, texts = 0;
    for (size_t i = 1; i < cuts.size(); ++i) {
      tokens = std::max(tokens, ends[cuts[i]] - ends[cuts[i - 1]]);
      texts = std::max(texts, cuts[i] - cuts[i - 1]);
    }
    return {tokens, texts, tokens};
  }

  // It holds whole groups of rows. It is odd, or the buffers of a request with 128 tokens would all
  // start in the same cache sets.
  static int64_t room(int64_t rows) { return round_up(rows, 16) + 1; }
  static constexpr int64_t kTile = 6;  // a band is a multiple of this
  int64_t band_size() const { return band_rows_ ? widths_[kBand] * room(band_rows_ + kTile) : 0; }
  int64_t team_size(Sizes part) const {
    return widths_[0] * room(part[0]) + widths_[1] * room(part[1]) + widths_[2] * room(part[2]);
  }
  int64_t size(Sizes part, int teams, int threads) const {
    require(std::min(teams, threads) > 0 && std::max(teams, threads) <= UINT16_MAX, "a team");
    return teams * team_size(part) + threads * band_size() + kLine;
  }

  void run_part(Threads threads, const Request& request, int64_t first, int64_t last, int team,
                double* seconds = nullptr) const {
    std::vector<int64_t> offsets(request.ends + first, request.ends + last + 1);
    for (int64_t& end : offsets) end -= request.ends[first];
    std::vector<void*> arrays{offsets.data()};
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Buffer& b = arrays_[i];
      const int64_t row = b.rows == kTexts ? first : request.ends[first];
      arrays.push_back(request.arrays[i] + row * b.stride * (b.is_index() ? 8 : 4));
    }
    const int64_t tokens = offsets.back();
    Call call{{tokens, last - first, tokens}, {}, {}, arrays.data()};
    call.seconds = seconds;
    float* next = request.workspace + team * team_size(request.largest);
    for (const Rows rows : {kTokens, kTexts, kBand}) {
      call.workspace[rows] = next, call.room[rows] = room(call.sizes[rows]);
      next += widths_[rows] * call.room[rows];
    }
    Bands bands{fused_rows_, 0, room(band_rows_ + kTile), band_size(), request.scratch};
    if (band_rows_ && 2 * tokens >= threads.count * band_rows_) {
      const int64_t count = ceil_div(tokens, threads.count * band_rows_) * threads.count;
      bands.rows = round_up(ceil_div(tokens, count), kTile);
    }
    for (size_t step = 0; step < steps_.size();) step = advance(threads, steps_, step, call, bands);
  }

  Argument read(py::handle given) {
    Argument a;
    if (given.is_none()) return a;
    if (py::hasattr(given, "_asdict")) return read(given.attr("_asdict")());
    if (py::isinstance<py::dict>(given)) {
      a.kind = Argument::kTuple;
      for (const auto [name, part] : py::reinterpret_borrow<py::dict>(given)) {
        const uint64_t key = key_of(name.cast<std::string>());
        for (const Argument& other : a.parts) require(other.key != key, "names that start apart");
        a.parts.emplace_back(read(part)).key = key;
      }
    } else if (py::isinstance<py::tuple>(given)) {
      a.kind = Argument::kTuple;
      for (const py::handle part : given) a.parts.push_back(read(part));
    } else if (py::isinstance<Buffer>(given)) {
      a.kind = Argument::kBuffer;
      const Buffer& b = a.buffer = given.cast<Buffer>();
      if (!b.is_array) widths_[b.rows] = std::max(widths_[b.rows], b.place + b.copies * b.stride);
      else require(size_t(b.place) <= arrays_.size(), "each of a program's arrays");
    } else if (py::isinstance<py::str>(given)) {
      a.kind = Argument::kName, a.name = given.cast<std::string>();
    } else if (py::isinstance<py::buffer>(given)) {
      const auto array = py::reinterpret_borrow<py::buffer>(given);
      const auto bytes = [](auto m) {
        return Matrix<char>{(char*)m.data, m.rows, m.cols, m.row_stride};
      };
      const bool is_index = array.request().itemsize == 8;
      a.kind = Argument::kConstant, a.buffer.type = is_index ? Type::kInt64 : Type::kFloat32;
      a.constant = is_index ? bytes(constants_.contiguous<const int64_t>(array))
                            : bytes(constants_.contiguous<const float>(array));
    } else {
      a.kind = Argument::kNumber, a.number = given.cast<double>();
    }
    return a;
  }

  Buffers constants_;
  const std::vector<Buffer> arrays_;
  const int64_t band_rows_, fused_rows_;
  std::vector<Step> steps_;
  int64_t widths_[3] = {};
};

int number_of(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "known kinds of rows, and known dtypes");
  return found - names.begin();
}

}  // namespace

void bind_program(pybind11::module_& m) {
  using namespace py::literals;
  name_kernels(step_kernels());
  py::class_<Buffer>(m, "Buffer", py::module_local())
      .def(py::init([](const std::string& rows, const std::string& dtype, uint32_t width,
                       uint32_t stride, uint32_t copies, uint32_t place, bool is_array, bool scaled,
                       uint8_t group) {
             const Buffer b{
                 Rows(number_of(rows, {"tokens", "texts", "band"})),
                 Type(number_of(dtype, {"float32", "bfloat16", "int8", "int16", "int64"})),
                 width,
                 stride,
                 copies,
                 place,
                 is_array,
                 scaled,
                 group};
             require(is_array ? b.rows != kBand : !b.is_index(), "indices that a call brings");
             return b;
           }),
           "rows"_a, "dtype"_a, "width"_a, "stride"_a, "copies"_a, "place"_a, "is_array"_a,
           "scaled"_a = false, "group"_a = 1);
  py::class_<Program>(m, "Program", py::module_local())
      .def(py::init<const py::list&, std::vector<Buffer>, uint16_t, uint16_t>())
      .def("workspace_size", &Program::workspace_size)
      .def("run", &Program::run)
      .def("profile", &Program::profile);
}

}  // namespace imkern::cpu
