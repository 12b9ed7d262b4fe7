// A plan, as data that one team of threads runs from start to end.
//
// A buffer is stated to have a row for each token or for each text, and its place in the workspace
// is a number of floats for each such row. So one program serves every size of request, in a
// workspace no larger than that request needs, and any number of calls at once.
//
// A chain is a run of steps in which no row depends on another. With tokens enough, a thread takes
// a band of rows through a whole chain. That needs no barrier, and the buffers that live only
// within the chain are then the thread's own, and small enough to stay in its cache. A fusion is
// a run of such steps with no product, and always goes a few rows at a time.
#pragma once

#include <chrono>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/attention.h"
#include "cpu/words.h"
#include "math/step.h"

namespace imkern::cpu {

enum Rows { kTokens, kTexts, kBand };
enum class Type { kFloat32, kBFloat16, kInt8, kInt16, kInt64 };

// As in imkern/runtime/engine/operations.py.
struct Buffer {
  Rows rows;
  Type type;
  int64_t width, stride;  // the second is in words of 32 bits, or for kInt64 in elements
  int64_t copies;         // which lie one below the other
  int64_t place;          // in the workspace, or among the call's arrays
  bool is_array, scaled;
  int group;

  bool is_index() const { return type == Type::kInt64; }
};

// A name's first eight letters, which compare in one instruction.
IMKERN_INLINE uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  std::memcpy(&key, name.data(), std::min(name.size(), sizeof key));
  return key;
}

// An operation's values, or one of them. It is a tree, like the named tuples of contract.py.
struct Argument {
  enum { kAbsent, kNumber, kName, kConstant, kBuffer, kTuple } kind = kAbsent;
  uint64_t key = 0;  // of its own name, in the tuple that holds it
  double number = 0;
  std::string name;
  Matrix<char> constant{};  // its stride is in elements
  Buffer buffer{};          // for a constant, `type` alone is set
  std::vector<Argument> parts;
};

// The memory and the sizes of one part of a request.
struct Call {
  int64_t sizes[3], room[3];  // by Rows
  float* workspace[3];
  void* const* arrays;
  int64_t first[3] = {};           // the row at which the present band or fusion starts
  mutable bool converged = false;  // set by a step that ends its loop
  double* seconds = nullptr;       // of each step, if a call on one thread is being profiled

  Call of_tokens(int64_t row, int64_t most) const {
    Call some = *this;
    some.first[kTokens] = some.first[kBand] = row;
    some.sizes[kTokens] = some.sizes[kBand] = std::min(most, sizes[kTokens] - row);
    return some;
  }
};

// An argument in one call, which converts to what a kernel takes. One that is absent gives a value
// without data. A conversion throws if the kinds differ, which a program finds out as it is made.
class Operand {
 public:
  Operand(const Argument& argument, const Call& call) : a_(argument), call(call) {}

  bool is_given() const { return a_.kind != Argument::kAbsent; }
  size_t size() const { return a_.parts.size(); }
  Operand item(size_t i) const { return {expect(Argument::kTuple).parts.at(i), call}; }
  template <size_t Size>
  IMKERN_INLINE Operand operator[](const char (&name)[Size]) const {
    return find(key_of({name, Size - 1}));
  }
  double number() const { return is_given() ? expect(Argument::kNumber).number : 0; }
  const std::string& name() const { return expect(Argument::kName).name; }

  template <class T>
  operator Matrix<T>() const {
    if (!is_given()) return {};
    const Buffer& b = a_.buffer;
    check(b.type == (std::is_integral_v<T> ? Type::kInt64 : Type::kFloat32) && b.stride == b.width);
    if (const auto& c = a_.constant; a_.kind == Argument::kConstant)
      return {reinterpret_cast<T*>(c.data), c.rows, c.cols, c.row_stride};
    return memory<T>();
  }
  template <class T>
  operator T*() const {
    return operator Matrix<std::remove_const_t<T>>().data;
  }
  int64_t width() const { return expect(Argument::kBuffer).buffer.width; }
  // Rows in the form that this tile multiplies.
  template <class Tile>
  WordRows words() const {
    const Buffer& b = a_.buffer;
    constexpr Type kTwo = Tile::kRotated ? Type::kInt16 : Type::kBFloat16;
    check(b.type == (Tile::kTerms == 4   ? Type::kInt8
                     : Tile::kTerms == 2 ? kTwo
                                         : Type::kFloat32) &&
          b.scaled == Tile::kRotated && b.group == Tile::kGroup);
    return word_rows();
  }
  Activations activations() const {
    if (a_.buffer.type != Type::kBFloat16) return operator Matrix<float>();
    return {word_rows(), width()};
  }
  operator Sequences() const { return {*this, call.sizes[kTexts]}; }
  // Each reads the fields of the contract's named tuple.
#define IMKERN_READS(Result, ...) \
  operator Result() const {       \
    const Operand& a = *this;     \
    return {__VA_ARGS__};         \
  }
  IMKERN_READS(math::Field<float>, float(a["scale"].number()), float(a["shift"].number()))
  IMKERN_READS(Norm<float>, a["weight"], a["bias"], float(a["eps"].number()), {})
  IMKERN_READS(DualPrecision<float>, a["state"], a["operand"])
  IMKERN_READS(Branches<float>, a["skip"], a["branch"])
  IMKERN_READS(Normed<float>, a["unit"], a["rstd"])
  IMKERN_READS(Residual<float>, a["r"], a["squares"])
  IMKERN_READS(Rotary<float>, a["cos"], a["sin"])
  IMKERN_READS(Polyak<float>, a["g"], a["size"], a["steepness"])
  IMKERN_READS(Heads, a["sequences"], int64_t(a["number"].number()), {}, a["window"]["places"],
               int64_t(a["window"]["radius"].number()))
  IMKERN_READS(Relative<float>, float(a["scale"].number()), a["buckets"], a["bias"], a["keys"],
               a["queries"], a["places"])
#undef IMKERN_READS

 private:
  static void check(bool holds) {
    if (!holds) throw std::invalid_argument("an argument of another kind");
  }
  const Argument& expect(int kind) const { return check(a_.kind == kind), a_; }
  Operand find(uint64_t key) const {
    if (!is_given()) return *this;
    for (const Argument& part : a_.parts)
      if (part.key == key) return {part, call};
    throw std::invalid_argument("an operation lacks a value that its kernel reads");
  }
  template <class T>
  Matrix<T> memory() const {
    const Buffer& b = expect(Argument::kBuffer).buffer;
    void* const data =
        b.is_array ? call.arrays[b.place] : call.workspace[b.rows] + b.place * call.room[b.rows];
    const int64_t skipped = call.first[b.rows] * b.stride;
    return {static_cast<T*>(data) + skipped, b.copies * call.sizes[b.rows], b.width, b.stride};
  }
  WordRows word_rows() const {
    const Matrix<float> m = memory<float>();
    return {m.data, m.rows, m.row_stride, a_.buffer.group};
  }

  const Argument& a_;

 public:
  const Call& call;
};

using StepKernel = void (*)(Threads, Operand arguments);

// By the names that plans use.
inline std::map<std::string, StepKernel>& step_kernels() {
  static std::map<std::string, StepKernel> kernels;
  return kernels;
}

struct Step {
  StepKernel kernel;
  Argument arguments;
  size_t exit;                   // the step that comes next if this one ends its loop
  size_t chain_end, fusion_end;  // the step after the run that this one starts, or 0
};

// How rows are shared out among threads.
struct Bands {
  int64_t fused_rows;
  int64_t rows;        // 0 if chains do not go in bands
  int64_t room, size;  // of one thread's buffers: in rows, and in floats
  float* scratch;      // holds those of every thread
};

inline void run_step(Threads threads, const std::vector<Step>& steps, size_t number,
                     const Call& call) {
  using Clock = std::chrono::steady_clock;
  const auto start = call.seconds ? Clock::now() : Clock::time_point{};
  steps[number].kernel(threads, {steps[number].arguments, call});
  if (call.seconds)
    call.seconds[number] += std::chrono::duration<double>(Clock::now() - start).count();
}

// Runs the step of this number, or the chain or fusion that it starts. Returns the next number.
inline size_t advance(Threads threads, const std::vector<Step>& steps, size_t number,
                      const Call& call, const Bands& bands) {
  const Step& step = steps[number];
  const bool banded = bands.rows && step.chain_end > number;
  const size_t end = banded ? step.chain_end : step.fusion_end;
  if (end <= number) {
    call.converged = false;
    run_step(threads, steps, number, call);
    return call.converged ? step.exit : number + 1;
  }
  const int64_t rows = banded ? bands.rows : bands.fused_rows;
  parallel_tasks(threads, ceil_div(call.sizes[kTokens], rows), [&](int64_t task) {
    Call some = call.of_tokens(task * rows, rows);
    if (banded) {
      some.first[kBand] = 0, some.room[kBand] = bands.room;
      some.workspace[kBand] = bands.scratch + omp_get_thread_num() * bands.size;
    }
    for (size_t i = number; i < end; ++i) run_step({1}, steps, i, some);
  });
  return end;
}

}  // namespace imkern::cpu
