// The inner loop of a packed product, for each kind of instruction that can run it.
//
// A Dot adds the products of one word of a row, in all lanes, and a vector of the weight's words.
// Instructions beyond the build's target are spelt in assembly, so one build serves every processor
// of that target, and Python chooses among those that the present one has.
#pragma once

#include "contract.h"
#include "cpu/rotation.h"

namespace imkern::cpu {

constexpr int kBlockColumns = 64;  // of a block of the weight, and of the buffer for its sums

using Words = Vec<uint32_t>;

struct FmaDot : Fp32Words {
  static constexpr int kRows = 6;

  static IMKERN_INLINE Vec<Sum> add(Vec<Sum> sums, Words a, Words b, int) {
    return sums + (Vec<float>)a * (Vec<float>)b;
  }
};

struct WideningDot : WideBf16Words {
  static constexpr int kRows = kRegisters > 16 ? 6 : 4;

  static IMKERN_INLINE Vec<Sum> add(Vec<Sum> sums, Words a, Words b, int part) {
    return FmaDot::add(sums, a, part == 0 ? b << 16 : b & 0xFFFF0000, 0);
  }
};

using UnsignedBytes = RotatedWords<int8_t, 127, 127, 128>;
using SignedBytes = RotatedWords<int8_t, 127, 127>;
using Shorts = RotatedWords<int16_t, 32767, 32767>;

template <class Format>
struct PortableDot : Format {
  static constexpr int kRows = 2;

  static IMKERN_INLINE Words add(Words sums, Words a, Words b, int) {
    constexpr int kBits = 32 / Format::kTerms;
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += kBits) {
      const auto term = [=](Words word) { return (Vec<int32_t>)(word << shift) >> (32 - kBits); };
      sums += (Words)(term(a) * term(b));
    }
    return sums;
  }
};

#if defined(__AVX2__)
// vpmaddubsw saturates a pair's sum at 16 bits, which seven bits of the row never reach.
struct PairsDot : RotatedWords<int8_t, 63, 127, 64> {
  static constexpr int kRows = 4;

  static IMKERN_INLINE Words add(Words sums, Words a, Words b, int) {
    Words pairs;
    const Words ones = Words{} + 0x10001;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(pairs)
        : "v"(a), "v"(b), "v"(ones));
    return sums;
  }
};

struct ShortPairsDot : Shorts {
  static constexpr int kRows = 6;

  static IMKERN_INLINE Words add(Words sums, Words a, Words b, int) {
    Words pairs;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(a), "v"(b));
    return sums;
  }
};
#endif

#if defined(__aarch64__)
struct ArmDot : SignedBytes {
  static constexpr int kRows = 6;

  static IMKERN_INLINE Words add(Words sums, Words a, Words b, int) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};
#endif

#if defined(IMKERN_NEW_INSTRUCTIONS)
template <class Format>
struct VnniDot : Format {
  static constexpr int kRows = 6;

  static IMKERN_INLINE Words add(Words sums, Words a, Words b, int) {
    if constexpr (kVectorBytes == 64) {
      if constexpr (Format::kTerms == 4) asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
      else asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    } else if constexpr (Format::kTerms == 4) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    } else {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    }
    return sums;
  }
};
#endif

#if defined(IMKERN_NEW_INSTRUCTIONS) && defined(__AVX512BW__)
struct Bf16Dot : Bf16Words {
  static constexpr int kRows = 6;

  static IMKERN_INLINE Vec<Sum> add(Vec<Sum> sums, Words a, Words b, int) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};
#endif

// Winograd's inner product (1968) trades a multiplication for two additions:
//
//     a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁
//
// The last two terms belong to a row alone and to a column alone: they are `Scaling`'s excess. Zen
// has two adders beside its two multipliers. One such pair and one plain word in turn keep all four
// busy, which does three words in the time of two. An integer gives up a bit, so that sums fit.
template <class Dot, class Term, int RowTop = 0, int WeightTop = 0, int Zero = 0>
struct Winograd : RotatedWords<Term, RowTop, WeightTop, Zero, true> {
  static constexpr int kRows = 8;

  template <class Sums>
  static IMKERN_INLINE Sums add(Sums sums, Words a, Words b, int part) {
    return Dot::add(sums, a, b, part);
  }
  static IMKERN_INLINE Words plus(Words a, Words b) {
    using Lane = std::conditional_t<sizeof(Term) == 1, uint8_t,
                                    std::conditional_t<sizeof(Term) == 2, uint16_t, float>>;
    return (Words)((Vec<Lane>)a + (Vec<Lane>)b);
  }
};

// Asks for the next block of the weight, a little with each word, so that its way from memory
// takes as long as all the arithmetic on the present block.
struct Lookahead {
  uintptr_t at;
  int64_t step;  // in bytes for each word, and at most a panel's width

  template <int Lines, int Count>  // in that width, and of words
  IMKERN_INLINE void advance() {
#pragma GCC unroll 3
    for (int i = 0; i < Count; ++i) __builtin_prefetch((const void*)(at + 64 * i));
    if (__builtin_expect(Lines > 1 && step > 64, 0))
#pragma GCC unroll 12
      for (int i = Count; i < Count * Lines; ++i) __builtin_prefetch((const void*)(at + 64 * i));
    at += Count * step;
  }
  // For AMX, which needs L1 for its rows, so these lines go to L2.
  IMKERN_INLINE void advance_by(int words) {
    for (int64_t byte = 0; byte < words * step; byte += 64)
      __builtin_prefetch((const void*)(at + byte), 0, 2);
    at += words * step;
  }
};

struct NoLookahead {
  template <int Lines, int Count>
  IMKERN_INLINE void advance() {}
  IMKERN_INLINE void advance_by(int) {}
};

// Multiplies up to kRows rows by a panel of kWidth columns, with the sums in vector registers. It
// writes the columns of `out`, rounded up to kColumnStep, as far as the panel goes, or adds to
// them.
template <class Dot>
struct VectorTile : Dot {
  using Sum = typename Dot::Sum;
  // Winograd's loop is through a panel sooner, and L2 keeps up only with a narrow, tall tile.
  static constexpr int kVectors = Dot::kWinograd ? 2 : kRegisters / 8,
                       kWidth = kVectors * kLanes<float>;
  static constexpr int kGroup = 1;  // of the WordRows that it reads
  static constexpr int kColumnStep = kWidth / 2;
  static constexpr bool kOverlaps = false;  // whether it calls `meanwhile` as it goes

  template <class Ahead, class Meanwhile>
  static IMKERN_INLINE void multiply(WordRows a, const float* panel, int64_t words, Ahead& ahead,
                                     Matrix<Sum> out, bool add, Meanwhile) {
    resume(a, panel, words, ahead, nullptr, out, add);
  }

  // Winograd's loop can go on from the sums of earlier words, which lie as those of `out` do. After
  // lines in threes, that gives the bits of one pass.
  template <class Ahead>
  static IMKERN_INLINE void resume(WordRows a, const float* panel, int64_t words, Ahead& ahead,
                                   const Sum* earlier, Matrix<Sum> out, bool add) {
    if (out.cols <= kColumnStep)
      by_rows<Dot::kRows, kVectors / 2>(a, panel, words, ahead, earlier, out, add);
    else by_rows<Dot::kRows, kVectors>(a, panel, words, ahead, earlier, out, add);
  }

 private:
  template <int Rows, int Vectors, class Ahead>
  static void by_rows(const WordRows& a, const float* panel, int64_t words, Ahead& shared,
                      const Sum* earlier, const Matrix<Sum>& out, bool add) {
    if constexpr (Rows > 1)
      if (a.rows < Rows)
        return by_rows<Rows - 1, Vectors>(a, panel, words, shared, earlier, out, add);
    Ahead ahead = shared;  // a local copy lives in registers
    Vec<Sum> sums[Rows][Vectors] = {};
    if (Dot::kWinograd && earlier)
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = Whole{j * kLanes<float>}.load(earlier + i * out.row_stride);
    const float* column = a.data;
    const float* const end = panel + words * kWidth;
    // Word k from here on: of row i in all lanes, and of the panel's vector j.
    const auto left = [&](int i, int k) __attribute__((always_inline)) {
      return Words{} + read_as<uint32_t>(column + i * a.row_stride + k);
    };
    const auto right = [&](Words(&b)[Vectors], int k) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j)
        b[j] = (Words)Whole{j * kLanes<float>}.load(panel + k * kWidth);
    };
    const auto plain = [&](int k, int of_panel) __attribute__((always_inline)) {
      Words b[Vectors];
      right(b, of_panel);
#pragma GCC unroll 2
      for (int part = 0; part < Dot::kParts; ++part)
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          const Words word = left(i, k + part);
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j) sums[i][j] = Dot::add(sums[i][j], word, b[j], part);
        }
    };
    // Three lines at a time: words k of the first two are a pair, and word k of the third is plain.
    if constexpr (Dot::kWinograd)
      for (; end - panel >= 3 * kLine * kWidth; column += 2 * kLine)
#pragma GCC unroll 1
        for (int k = 0; k < kLine; ++k, panel += 3 * kWidth, ++column) {
          ahead.template advance<kWidth / kLine, 3>();
          Words b0[Vectors], b1[Vectors];
          right(b0, 0), right(b1, 1);
#pragma GCC unroll 8
          for (int i = 0; i < Rows; ++i) {
            const Words a0 = left(i, 0), a1 = left(i, kLine);
#pragma GCC unroll 4
            for (int j = 0; j < Vectors; ++j)
              sums[i][j] = Dot::add(sums[i][j], Dot::plus(a0, b1[j]), Dot::plus(a1, b0[j]), 0);
          }
          plain(2 * kLine, 2);
        }
#pragma GCC unroll 1
    for (; panel != end; panel += kWidth, column += Dot::kParts)
      ahead.template advance<kWidth / kLine, 1>(), plain(0, 0);
    shared = ahead;
    const Matrix<Sum> to = out;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        const Whole at{j * kLanes<float>};
        at.store(to[i], add ? sums[i][j] + at.load(to[i]) : sums[i][j]);
      }
  }
};

}  // namespace imkern::cpu
