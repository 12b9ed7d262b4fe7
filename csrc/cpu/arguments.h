// Checked views of Python's tensors and named tuples. They use torch's Python interface only, so
// one build serves every version of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <utility>

#include "cpu/attention.h"
#include "cpu/norm.h"
#include "cpu/step.h"

namespace imkern::cpu {

namespace py = pybind11;
using Object = const py::object&;

constexpr int64_t kAny = -1;

inline void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(std::string("imkern's CPU kernels need ") + what);
}

// Looked up once, when the module is imported, and never released.
template <class T>
inline py::handle torch_dtype;
inline py::handle torch_get_num_threads;

inline void import_torch() {
  const auto find = [](const char* name) {
    return py::object(py::module_::import("torch").attr(name)).release();
  };
  torch_dtype<float> = find("float32");
  torch_dtype<double> = find("float64");
  torch_dtype<int64_t> = find("int64");
  torch_get_num_threads = find("get_num_threads");
}

template <class T>
bool has_dtype(Object tensor) {
  return torch_dtype<T>.is(py::object(tensor.attr("dtype")));
}

// A tensor of one or two dimensions with contiguous rows. A vector is one row.
template <class T>
Matrix<T> view(Object tensor, int64_t rows = kAny, int64_t cols = kAny) {
  require(has_dtype<T>(tensor) && tensor.attr("is_cpu").cast<bool>(), "CPU tensors of one dtype");
  const py::tuple shape = tensor.attr("shape"), strides = tensor.attr("stride")();
  const size_t rank = shape.size();
  require(rank == 1 || rank == 2, "vectors and matrices");
  const Matrix<T> m{reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>()),
                    rank == 2 ? shape[0].cast<int64_t>() : 1, shape[rank - 1].cast<int64_t>(),
                    strides[0].cast<int64_t>()};
  require((rows == kAny || m.rows == rows) && (cols == kAny || m.cols == cols), "matching shapes");
  if (m.rows == 0 || m.cols == 0) return m;
  require(m.data, "tensors that have storage");
  require(m.cols == 1 || strides[rank - 1].cast<int64_t>() == 1, "contiguous rows");
  return m;
}

// The arguments of one call, whose matrices are [rows, cols] unless said otherwise.
template <class Element>
struct Arguments {
  using T = Element;
  int64_t rows, cols;

  Matrix<T> matrix(Object tensor) const { return view<T>(tensor, rows, cols); }
  Matrix<T> matrix(Object tensor, int64_t width) const { return view<T>(tensor, rows, width); }
  T* per_row(Object tensor) const { return view<T>(tensor, 1, rows).data; }
  T* per_column(Object tensor) const { return view<T>(tensor, 1, cols).data; }
  T number(Object value) const { return T(value.cast<double>()); }

  Split<T> split(Object s) const { return {matrix(s.attr("skip")), matrix(s.attr("branch"))}; }
  Normed<T> normed(Object n) const { return {matrix(n.attr("unit")), per_row(n.attr("rstd"))}; }

  Polyak<T> polyak(Object p) const {
    return {matrix(p.attr("g")), per_row(p.attr("size")), per_row(p.attr("steepness"))};
  }

  math::Field<T> field(Object f) const { return {number(f.attr("scale")), number(f.attr("shift"))}; }

  Dropout dropout(Object d) const {
    if (d.is_none()) return {};
    return {uint64_t(*view<int64_t>(d.attr("seed"), 1, 1).data), d.attr("site").cast<uint32_t>(),
            d.attr("threshold").cast<uint32_t>(), d.attr("scale").cast<double>()};
  }

  Norm<T> norm(Object n) const {
    return {per_column(n.attr("weight")), per_column(n.attr("bias")), number(n.attr("eps")),
            dropout(n.attr("dropout"))};
  }

  Sequences sequences(Object s) const {
    const Matrix<int64_t> offsets = view<int64_t>(s.attr("offsets"), 1);
    const int64_t *first = offsets.data, *last = first + offsets.cols;
    require(first < last && *first == 0 && last[-1] == rows && std::is_sorted(first, last),
            "offsets that rise from 0 to the number of tokens");
    return {first, offsets.cols - 1};
  }

  // Here `cols` is the width of qkv.
  Heads heads(Object h) const {
    const int64_t number = h.attr("number").cast<int64_t>();
    require(number > 0 && number <= cols && cols % (3 * number) == 0, "heads that divide the width");
    return {sequences(h.attr("sequences")), number, dropout(h.attr("dropout"))};
  }
};

// Calls body(Arguments<T>) with the precision and shape of `leader`.
template <class Body>
void dispatch(Object leader, Body body) {
  const auto with = [&](auto element) {
    const auto m = view<decltype(element)>(leader);
    body(Arguments<decltype(element)>{m.rows, m.cols});
  };
  has_dtype<double>(leader) ? with(double{}) : with(float{});
}

// Calls kernel(threads, arguments...) without the GIL, on as many threads as torch would use.
template <class... Parameters, class... Given>
void run(void (*kernel)(int, Parameters...), Given... arguments) {
  const int threads = py::cast<int>(torch_get_num_threads());
  const py::gil_scoped_release unlocked;
  kernel(threads, arguments...);
}

}  // namespace imkern::cpu
