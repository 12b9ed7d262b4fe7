// The host's stand-in for CUDA's bf16 conversions.
#pragma once

#include <cstdint>

using __nv_bfloat16 = uint16_t;

inline __nv_bfloat16 __ushort_as_bfloat16(uint16_t bits) { return bits; }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) {
  return __builtin_bit_cast(float, uint32_t(x) << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
