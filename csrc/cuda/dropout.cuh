// The dropout mask of a thread's pack.
#pragma once

#include "cuda/device.cuh"
#include "math/dropout.h"

namespace imkern::cuda {

template <class T>
class PackMask {
 public:
  IMKERN_DEVICE PackMask(const Dropout& dropout, int64_t row, Columns at) : scale_(dropout.scale) {
    if (!dropout.seed) return;
    const uint32_t key = math::row_key(*dropout.seed, dropout.site, row);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      dropped_ |= !math::is_kept(key, uint32_t(at.first + i), dropout.threshold) << i;
  }

  IMKERN_DEVICE Pack<T> operator()(const Pack<T>& w) const {
    return generate([&](int i) { return w[i] * (dropped_ >> i & 1 ? T(0) : scale_); });
  }

 private:
  const T scale_;
  uint32_t dropped_ = 0;  // a bit for each element
};

}  // namespace imkern::cuda
