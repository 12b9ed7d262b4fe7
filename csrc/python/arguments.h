// Checked views of Python's tensors and named tuples. They use torch's Python interface only, so
// one build serves every version of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>

#include "contract.h"
#include "math/step.h"

namespace imkern::python {

namespace py = pybind11;
using Object = const py::object&;

constexpr int64_t kAny = -1;

inline void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(std::string("imkern's kernels need ") + what);
}

// Looked up when the first tensor is met, so that a module loads without torch. Never released.
template <class T>
inline py::handle torch_dtype;
inline py::handle torch;

inline void import_torch() {
  py::module_ module = py::module_::import("torch");
  const auto find = [&](const char* name) { return py::object(module.attr(name)).release(); };
  torch_dtype<Half> = find("float16");
  torch_dtype<BFloat16> = find("bfloat16");
  torch_dtype<float> = find("float32");
  torch_dtype<double> = find("float64");
  torch_dtype<int64_t> = find("int64");
  torch = module.release();
}

template <class T>
bool has_dtype(Object tensor) {
  if (!torch) import_torch();
  return torch_dtype<T>.is(py::object(tensor.attr("dtype")));
}

// The arguments of one call. Its tensors are on the device of `leader`, and its matrices have the
// shape of `leader` unless said otherwise.
template <class State, class Operand = State>
struct Arguments {
  using T = State;
  using O = Operand;

  explicit Arguments(Object leader) : device(leader.attr("device")) {
    const py::tuple shape = leader.attr("shape");
    require(shape.size() == 2, "vectors and matrices");
    rows = shape[0].cast<int64_t>(), cols = shape[1].cast<int64_t>();
  }

  // A tensor of one or two dimensions with contiguous rows. A vector is one row.
  template <class E>
  Matrix<E> view(Object tensor, int64_t height, int64_t width) const {
    require(has_dtype<E>(tensor), "tensors of matching dtypes");
    require(device.equal(tensor.attr("device")), "tensors on one device");
    const py::tuple shape = tensor.attr("shape"), strides = tensor.attr("stride")();
    const size_t rank = shape.size();
    require(rank == 1 || rank == 2, "vectors and matrices");
    const Matrix<E> m{reinterpret_cast<E*>(py::cast<uintptr_t>(tensor.attr("data_ptr")())),
                      rank == 2 ? shape[0].cast<int64_t>() : 1, shape[rank - 1].cast<int64_t>(),
                      strides[0].cast<int64_t>()};
    require((height == kAny || m.rows == height) && (width == kAny || m.cols == width),
            "matching shapes");
    if (m.rows == 0 || m.cols == 0) return m;
    require(m.data, "tensors that have storage");
    require(m.cols == 1 || strides[rank - 1].cast<int64_t>() == 1, "contiguous rows");
    return m;
  }

  Matrix<T> state(Object tensor) const { return view<T>(tensor, rows, cols); }
  Matrix<T> state(Object tensor, int64_t width) const { return view<T>(tensor, rows, width); }
  Matrix<O> operand(Object tensor) const { return view<O>(tensor, rows, cols); }
  Matrix<O> operand(Object tensor, int64_t width) const { return view<O>(tensor, rows, width); }
  // Without data for None.
  template <class E = T>
  Matrix<E> optional(Object tensor) const {
    return tensor.is_none() ? Matrix<E>{} : view<E>(tensor, rows, cols);
  }
  T* per_row(Object tensor) const { return view<T>(tensor, 1, rows).data; }
  T* per_column(Object tensor) const { return view<T>(tensor, 1, cols).data; }
  T number(Object value) const { return T(value.cast<double>()); }

  DualPrecision<T, O> dual(Object s) const {
    return {state(s.attr("state")), operand(s.attr("operand"))};
  }
  Branches<T, O> split(Object s) const {
    return {state(s.attr("skip")), operand(s.attr("branch"))};
  }
  Branches<T, O> split(Object skip, Object branch) const {
    return {state(skip), optional<O>(branch)};
  }
  Normed<T> normed(Object n) const { return {state(n.attr("unit")), per_row(n.attr("rstd"))}; }
  Residual<T> residual(Object r) const { return {state(r.attr("r")), per_row(r.attr("squares"))}; }

  Polyak<T> polyak(Object p) const {
    return {state(p.attr("g")), per_row(p.attr("size")), per_row(p.attr("steepness"))};
  }

  math::Field<T> field(Object f) const {
    return {number(f.attr("scale")), number(f.attr("shift"))};
  }

  Dropout dropout(Object d) const {
    if (d.is_none()) return {};
    return {view<int64_t>(d.attr("seed"), 1, 1).data, d.attr("site").cast<uint32_t>(),
            d.attr("threshold").cast<uint32_t>(), d.attr("scale").cast<double>()};
  }

  Norm<T> norm(Object n) const {
    const py::object bias = n.attr("bias");
    return {per_column(n.attr("weight")), bias.is_none() ? nullptr : per_column(bias),
            number(n.attr("eps")), dropout(n.attr("dropout"))};
  }

  Sequences sequences(Object s) const { return sequences(s, rows); }

  // The values are checked where the host can read them.
  Sequences sequences(Object s, int64_t total) const {
    const Matrix<int64_t> offsets = view<int64_t>(s.attr("offsets"), 1, kAny);
    const int64_t *first = offsets.data, *last = first + offsets.cols;
    require(first < last && (!is_on("cpu") ||
                             (*first == 0 && last[-1] == total && std::is_sorted(first, last))),
            "offsets that rise from 0 to the number of tokens");
    return {first, offsets.cols - 1};
  }

  bool is_on(const char* type) const { return py::cast<std::string>(device.attr("type")) == type; }

  py::object device;
  int64_t rows, cols;
};

// A kernel's name as a value. Its first argument decides which back end's kernel is meant.
#define IMKERN_KERNEL(name) [](auto... arguments) { name(arguments...); }

}  // namespace imkern::python
