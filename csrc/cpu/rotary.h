// Turns each head of q and k by its token's angles, in place. A `sign` of -1 turns them back.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "math/rotary.h"

namespace imkern::cpu {

template <class T>
void rotate(Threads threads, Matrix<T> qkv, Rotary<T> rotary, T sign) {
  const int64_t half = rotary.cos.cols, end = qkv.cols / 3 * 2;
  parallel_rows(threads, qkv.rows, end, [&](int64_t row) {
    for (T* head = qkv[row]; head < qkv[row] + end; head += 2 * half)
      for_each<T>(half, [=](auto i) {
        const auto [first, second] =
            math::rotated<Vec<T>>({i.load(head), i.load(head + half)}, i.load(rotary.cos[row]),
                                  sign * i.load(rotary.sin[row]));
        i.store(head, first);
        i.store(head + half, second);
      });
  });
}

}  // namespace imkern::cpu
