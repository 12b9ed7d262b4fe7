// The inner loop of a packed product in AMX's tile registers.
#pragma once

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/dots.h"

namespace imkern::cpu {

// What LDTILECFG reads.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#if defined(IMKERN_NEW_INSTRUCTIONS) && defined(__AVX512BW__) && defined(__linux__)
#define IMKERN_AMX
// GCC's own intrinsics do not tell the optimiser which memory these read.
struct Amx {
  // Linux gives a process the tile registers only on request.
  static bool enable() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }
  static IMKERN_INLINE void configure(const TileShapes& s) {
    asm volatile("ldtilecfg %0" ::"m"(s));
  }
  static IMKERN_INLINE void release() { asm volatile("tilerelease"); }
  template <int Tile>
  static IMKERN_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
  }
  template <int Tile>
  static IMKERN_INLINE void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(from), "r"(stride) : "memory");
  }
  template <int Tile>
  static IMKERN_INLINE void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(to), "r"(stride) : "memory");
  }
  // C += A B, of unsigned bytes in A and signed ones in B, or of bf16 in both.
  template <class Sum, int C, int A, int B>
  static IMKERN_INLINE void add() {
    if constexpr (std::is_same_v<Sum, float>)
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
    else asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};
#endif

// Up to 32 rows by 32 columns. Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the
// weight, so each product needs one load. Tiles are always whole: `a` and `out` must have memory
// for a multiple of 16 rows, and what the spare rows hold affects no other.
template <class Format, class Registers>
class AmxTile : public Format {
 public:
  using Sum = typename Format::Sum;
  static constexpr int kRows = 32, kWidth = 32, kStep = kLine, kGroup = 16;
  static constexpr int kColumnStep = kWidth;
  static constexpr bool kOverlaps = true;

  AmxTile() {
    TileShapes shapes;
    for (int tile = 0; tile < 8; ++tile) shapes.row_bytes[tile] = 64, shapes.rows[tile] = 16;
    Registers::configure(shapes);
  }
  ~AmxTile() { Registers::release(); }

  // The vector units are idle while the tiles multiply, so `meanwhile` is called after each step.
  template <class Ahead, class Meanwhile>
  void multiply(WordRows a, const float* panel, int64_t words, Ahead& ahead, Matrix<Sum> out,
                bool add, Meanwhile meanwhile) {
    const bool lower = a.rows > 16;
    const int64_t a_stride = (a.group == 1 ? a.row_stride : kLine) * sizeof(float);
    const int64_t b_stride = kWidth * sizeof(float), out_stride = out.row_stride * sizeof(Sum);
    each_sum(lower, out, [&](auto c, Sum* at) {
      if (add) Registers::template load<c.value>(at, out_stride);
      else Registers::template zero<c.value>();
    });
    for (int64_t word = 0; word < words; word += kStep, panel += kStep * kWidth) {
      Registers::template load<4>(a.word(0, word), a_stride);
      Registers::template load<6>(panel, b_stride);
      Registers::template add<Sum, 0, 4, 6>();
      Registers::template load<7>(panel + 16, b_stride);
      Registers::template add<Sum, 1, 4, 7>();
      if (lower) {
        Registers::template load<5>(a.word(16, word), a_stride);
        Registers::template add<Sum, 2, 5, 6>();
        Registers::template add<Sum, 3, 5, 7>();
      }
      ahead.advance_by(kStep);
      meanwhile();
    }
    each_sum(lower, out,
             [&](auto c, Sum* at) { Registers::template store<c.value>(at, out_stride); });
  }

 private:
  template <class Body>
  static IMKERN_INLINE void each_sum(bool lower, Matrix<Sum> out, Body body) {
    using std::integral_constant;
    body(integral_constant<int, 0>{}, out[0]), body(integral_constant<int, 1>{}, out[0] + 16);
    if (!lower) return;
    body(integral_constant<int, 2>{}, out[16]), body(integral_constant<int, 3>{}, out[16] + 16);
  }
};

}  // namespace imkern::cpu
