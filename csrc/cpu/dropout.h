// The dropout mask, a vector at a time.
#pragma once

#include "contract.h"
#include "cpu/simd.h"
#include "math/dropout.h"

namespace imkern::cpu {

template <class T>
struct RowMask {
  uint32_t key, threshold;
  T scale;

  // `v` times the mask of the columns from `at`.
  IMKERN_INLINE Vec<T> operator()(int64_t at, Vec<T> v) const {
    if (threshold == 0) return v;
    const auto kept = math::is_kept(key, lane_numbers<uint32_t, T>() + uint32_t(at), threshold);
    return v * (__builtin_convertvector(kept, Vec<T>) * -scale);  // a true lane is -1
  }
};

template <class T>
RowMask<T> row_mask(const Dropout& dropout, int64_t row, uint32_t head = 0) {
  if (!dropout.seed) return {};
  return {math::row_key(*dropout.seed, dropout.site + head, row), dropout.threshold,
          T(dropout.scale)};
}

}  // namespace imkern::cpu
