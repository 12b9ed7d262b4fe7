// The kernels that a program's steps name, and the binding that makes and runs a program.
#include <pybind11/stl.h>

#include <utility>

#include "cpu/activations.h"
#include "cpu/anderson.h"
#include "cpu/ends.h"
#include "cpu/first_rows.h"
#include "cpu/geglu.h"
#include "cpu/gelu.h"
#include "cpu/norm.h"
#include "cpu/program.h"
#include "cpu/rotary.h"
#include "cpu/step.h"
#include "python/buffers.h"

namespace imkern::cpu {
namespace {

using namespace python;
using Floats = Matrix<float>;

// Each takes the contract's inputs and then its results. bind_packed.cpp adds products and
// attention.
void name_kernels(std::map<std::string, StepKernel>& k) {
#define IMKERN_STEP(name) k[#name] = [](Threads t, Operand a)
  IMKERN_STEP(embed) {
    std::array<Lookup, 3> lookups{};
    for (size_t i = 0; i < a[1].size(); ++i) lookups.at(i) = {a[1][i][0], a[1][i][1]};
    embed(t, a[0], lookups, a[2]);
  };
  IMKERN_STEP(angles) { angles(t, a[0], a[1], a[2].number(), a[4]); };
  IMKERN_STEP(layer_norm) { add_norm<float>(t, {a[0], a[1]}, a[2], {a[3], a[3]}, {}); };
  IMKERN_STEP(normalize) { normalize(t, a[0], a[1]); };
  IMKERN_STEP(neighbours) { neighbours(t, a[0], a[1], a[2], a[3].number(), a[4]); };
  IMKERN_STEP(pool) {
    const Floats x = a[0], out = a[4];
    for (size_t i = 0; i < a[3].size(); ++i)
      pool(t, x, a[1], a[2], a[3][i].name(), out.block(0, i * x.cols, out.rows, x.cols));
  };
  IMKERN_STEP(first_rows) { first_rows<float>(t, a[0], a[1], a[2]); };
  IMKERN_STEP(rotate) { rotate<float>(t, a[0], a[1], a[2].number()); };
  IMKERN_STEP(geglu) { geglu<float>(t, a[0], {}, a[2]); };
  IMKERN_STEP(activate) { activate(t, a[0], a[1].name(), a[3]); };
  IMKERN_STEP(add_norm) { add_norm<float>(t, a[0], a[1], a[2][0], a[2][1]); };
  IMKERN_STEP(pre_norm) { pre_norm<float>(t, {a[0], a[1]}, a[2], a[4][0], a[4][1]); };
  IMKERN_STEP(explicit_step) { explicit_step<float>(t, a[0], a[1], a[2], a[4]); };
  IMKERN_STEP(anderson_step) {
    anderson_step<float>(t, a[0][0], a[1], a[2], a[3], {a[4][0], a[4][1], a[4][2]}, a[5].number(),
                         a[6].number(), a[7], a[8][0], &a.call.converged);
  };
  IMKERN_STEP(attention_vjp) { attention_vjp<float>(t, a[0], a[2], a[3], a[4]); };
  IMKERN_STEP(gelu_vjp) { gelu_vjp<float>(t, a[0], a[1], a[2]); };
  IMKERN_STEP(geglu_vjp) { geglu_vjp<float>(t, a[0], a[1], {}, a[3]); };
  IMKERN_STEP(add_norm_vjp) { add_norm_vjp<float>(t, a[0], a[1], a[2], a[4]); };
  IMKERN_STEP(pre_norm_vjp) { pre_norm_vjp<float>(t, a[0], a[1], a[2], a[3]); };
  IMKERN_STEP(residual) {
    residual<float>(t, a[0], a[1], a[2], a[3], a[4], a[5][0], a[5][1], a[5][2]);
  };
  IMKERN_STEP(bare_residual) {
    bare_residual<float>(t, a[0], a[1], a[2], a[3], {a[5][0][0], a[5][0][0]}, a[5][0][1]);
  };
  IMKERN_STEP(fixed_step) { fixed_step<float>(t, a[0][0], a[1], a[2], a[3], a[4].number(), a[5]); };
  IMKERN_STEP(polyak_step) {
    polyak_step<float>(t, a[0][0], a[1], a[2], a[3], a[4].number(), a[5], a[6][0], a[6][1]);
  };
#undef IMKERN_STEP
}

// It checks that buffers lie within the memory of a call. That a step's shapes agree with each
// other is the planner's to check, and that indices lie within their tables the caller's.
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
    for (const py::handle one : steps) {
      const auto [name, arguments, exit, chain_end, fusion_end] =
          one.cast<std::tuple<std::string, py::tuple, size_t, size_t, size_t>>();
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
      const int64_t least = b.width * (b.rows == kTexts ? cuts.back() : r.ends[cuts.back()]);
      r.arrays.push_back(b.is_index ? (char*)r.held.contiguous<const int64_t>(arrays[i], least).data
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

  void run_part(Threads threads, const Request& request, int64_t first, int64_t last,
                int team) const {
    std::vector<int64_t> offsets(request.ends + first, request.ends + last + 1);
    for (int64_t& end : offsets) end -= request.ends[first];
    std::vector<void*> arrays{offsets.data()};
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Buffer& b = arrays_[i];
      const int64_t row = b.rows == kTexts ? first : request.ends[first];
      arrays.push_back(request.arrays[i] + row * b.width * (b.is_index ? 8 : 4));
    }
    const int64_t tokens = offsets.back();
    Call call{{tokens, last - first, tokens}, {}, {}, arrays.data()};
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
    if (py::isinstance<py::tuple>(given)) {
      a.kind = Argument::kTuple;
      for (const py::handle part : given) a.parts.push_back(read(part));
    } else if (py::isinstance<Buffer>(given)) {
      a.kind = Argument::kBuffer;
      const Buffer& b = a.buffer = given.cast<Buffer>();
      if (!b.is_array) widths_[b.rows] = std::max(widths_[b.rows], b.place + b.copies * b.width);
      else require(size_t(b.place) <= arrays_.size(), "each of a program's arrays");
    } else if (py::isinstance<py::str>(given)) {
      a.kind = Argument::kName, a.name = given.cast<std::string>();
    } else if (py::isinstance<py::buffer>(given)) {
      const auto array = py::reinterpret_borrow<py::buffer>(given);
      const auto bytes = [](auto m) {
        return Matrix<char>{(char*)m.data, m.rows, m.cols, m.row_stride};
      };
      a.kind = Argument::kConstant, a.buffer.is_index = array.request().itemsize == 8;
      a.constant = a.buffer.is_index ? bytes(constants_.contiguous<const int64_t>(array))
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

}  // namespace

void bind_program(pybind11::module_& m) {
  name_kernels(step_kernels());
  py::class_<Buffer>(m, "Buffer", py::module_local())
      .def(py::init([](uint8_t rows, uint32_t width, uint32_t copies, uint32_t place, bool is_array,
                       bool is_index) {
        require(rows <= (is_array ? kTexts : kBand), "a known kind of rows");
        return Buffer{Rows(rows), width, copies, place, is_array, is_index};
      }));
  py::class_<Program>(m, "Program", py::module_local())
      .def(py::init<const py::list&, std::vector<Buffer>, uint16_t, uint16_t>())
      .def("workspace_size", &Program::workspace_size)
      .def("run", &Program::run);
}

}  // namespace imkern::cpu
