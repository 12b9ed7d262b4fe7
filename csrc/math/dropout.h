// The counter-based dropout mask. Every back end draws the same bits.
#pragma once

#include <cstdint>

#include "math/portable.h"

namespace imkern::math {

constexpr uint32_t kGolden = 0x9E3779B9u;

// MurmurHash3's 32-bit finaliser.
template <class U>
IMKERN_MATH U mix(U x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

IMKERN_MATH uint32_t row_key(uint64_t seed, uint32_t site, int64_t row) {
  return mix(mix(uint32_t(row) ^ uint32_t(seed)) + uint32_t(seed >> 32) + site * kGolden);
}

template <class U>
IMKERN_MATH auto is_kept(uint32_t key, U column, uint32_t threshold) {
  return (mix(key + column * kGolden) >> 8) >= threshold;
}

}  // namespace imkern::math
