// The first row of each sequence, and zeros for an empty one.
#pragma once

#include "cpu/parallel.h"

namespace imkern::cpu {

template <class T>
void first_rows(Threads threads, Matrix<T> x, Sequences sequences, Matrix<T> out) {
  parallel_rows(threads, sequences.count, x.cols, [&](int64_t i) {
    if (sequences.length(i) == 0) std::fill_n(out[i], x.cols, T(0));
    else std::copy_n(x[sequences.offsets[i]], x.cols, out[i]);
  });
}

}  // namespace imkern::cpu
