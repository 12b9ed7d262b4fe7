// Checked views of numpy's arrays, for the bindings that need no torch.
#pragma once

#include <vector>

#include "python/arguments.h"

namespace imkern::python {

// It keeps each array alive, and must be destroyed with the GIL held.
class Buffers {
 public:
  const py::buffer_info& hold(const py::buffer& array, bool writable = false) {
    return held_.emplace_back(array.request(writable));
  }

  // A vector is one row. A const E takes a read-only array too.
  template <class E>
  Matrix<E> contiguous(const py::buffer& array, int64_t least = 0) {
    const py::buffer_info& info = hold(array, !std::is_const_v<E>);
    require(info.item_type_is_equivalent_to<std::remove_const_t<E>>() && info.size >= least &&
                (info.ndim == 1 || info.ndim == 2) && PyBuffer_IsContiguous(info.view(), 'C') &&
                uintptr_t(info.ptr) % sizeof(E) == 0,
            "contiguous arrays of the right dtypes and sizes");
    const int64_t cols = info.shape.back();
    return {static_cast<E*>(info.ptr), info.ndim == 2 ? info.shape[0] : 1, cols, cols};
  }

 private:
  std::vector<py::buffer_info> held_;
};

}  // namespace imkern::python
