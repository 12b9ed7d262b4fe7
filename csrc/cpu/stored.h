// Packing a weight from where a file holds it, with no whole copy in between.
#pragma once

#include <vector>

#include "cpu/packing.h"

namespace imkern::cpu {

// One output's terms. They need not be aligned, and `stride` is in bytes.
struct StoredRow {
  enum Type { kFloat32, kFloat16, kBFloat16 } type;
  const char* data;
  int64_t stride;
};

namespace stored_detail {

template <class To, class From>
IMKERN_INLINE To read_as(const From* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline float from_half(uint16_t half) {
  const uint32_t size = half & 0x7FFF, bias = size >= 0x7C00 ? 224 : 112;
  const uint32_t bits = (size << 13) + (bias << 23);
  const float value = size < 0x400 ? size * 0x1p-24f : read_as<float>(&bits);
  return half & 0x8000 ? -value : value;
}

inline void widen(StoredRow row, int64_t terms, float* to) {
  if (row.type == StoredRow::kFloat32 && row.stride == sizeof(float))
    return void(std::memcpy(to, row.data, terms * sizeof(float)));
  for (int64_t i = 0; i < terms; ++i) {
    const char* const at = row.data + i * row.stride;
    const uint16_t narrow = read_as<uint16_t>(at);
    const uint32_t shifted = uint32_t(narrow) << 16;
    to[i] = row.type == StoredRow::kFloat32   ? read_as<float>(at)
            : row.type == StoredRow::kFloat16 ? from_half(narrow)
                                              : read_as<float>(&shifted);
  }
}

// Symmetric, with one scale for the row. Its bytes overwrite its start, and fill whole words.
inline void quantize(float* row, int64_t terms, float& scale, float& total) {
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  const auto plus = [](auto a, auto b) { return a + b; };
  Vec<float> sizes{}, zeros{}, sums{};  // `zeros` has a NaN unless all is finite
  for_each<float>(terms, [&](auto i) {
    const Vec<float> v = i.load(row);
    sizes = most(sizes, most(v, -v)), zeros += v * 0;
  });
  scale = std::max(fold_lanes<float>(sizes, most), 1e-30f) / 127 + fold_lanes<float>(zeros, plus);
  const float round = 0x1.8p23f;  // adding it leaves an integer's bits
  for_each<float>(terms, [&](auto i) {
    const Vec<float> q = i.load(row) / scale + round;
    sums += q - round;
    store_narrowed<uint8_t>(reinterpret_cast<char*>(row) + i.at, (Vec<uint32_t>)q);
  });
  total = scale * fold_lanes<float>(sums, plus);
}

}  // namespace stored_detail

// Fills what `PackedWeight` reads. `scales` and `totals` are for int8 alone.
template <class Tile>
void pack_stored(Threads threads, const std::vector<StoredRow>& rows, int64_t terms, float* words,
                 float* scales, float* totals) {
  constexpr bool kBytes = std::is_integral_v<typename Tile::Sum>;
  const int64_t outputs = rows.size(), stride = round_up(terms, kLine);
  const auto shape = PackedShape::of<Tile>(outputs, terms);
  parallel_tasks(threads, shape.blocks, [&](int64_t block) {
    const int64_t first = block * kBlockColumns;
    std::vector<float> room(kBlockColumns * stride);
    const Matrix<float> wide{room.data(), std::min<int64_t>(kBlockColumns, outputs - first),
                             kBytes ? ceil_div(terms, 4) : terms, stride};
    for (int64_t i = 0; i < wide.rows; ++i) {
      stored_detail::widen(rows[first + i], terms, wide[i]);
      if (kBytes) stored_detail::quantize(wide[i], terms, scales[first + i], totals[first + i]);
    }
    pack_weight<Tile>({1}, wide, words + shape.offset(block, 0));
  });
}

}  // namespace imkern::cpu
