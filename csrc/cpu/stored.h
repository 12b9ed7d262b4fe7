// Packing a weight from where a file holds it, with no whole copy in between.
#pragma once

#include <vector>

#include "cpu/packed.h"

namespace imkern::cpu {

// One output's terms. They need not be aligned, and `stride` is in bytes.
struct StoredRow {
  enum Type { kFloat32, kFloat16, kBFloat16 } type;
  const char* data;
  int64_t stride;
};

namespace stored_detail {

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

// For each term, its size in the weight: the norm of its column, once each row has the peak 1.
// They are given as shares of the largest. A row that is 0 or not finite does not count.
inline std::vector<float> column_sizes(Threads threads, const std::vector<StoredRow>& rows,
                                       int64_t terms) {
  const int64_t outputs = rows.size(), blocks = ceil_div(outputs, kBlockColumns);
  std::vector<float> squares(blocks * terms), sizes(terms);
  parallel_tasks(threads, blocks, [&](int64_t block) {
    std::vector<float> room(terms);
    float *const row = room.data(), *const own = &squares[block * terms];
    for (int64_t j = block * kBlockColumns; j < std::min(outputs, (block + 1) * kBlockColumns);
         ++j) {
      widen(rows[j], terms, row);
      Peak peak;
      for_each<float>(terms, [&](auto i) { peak.add(i.load(row)); });
      if (const float inverse = 1 / peak.value(); std::isnormal(inverse))
        for_each<float>(terms, [=](auto i) {
          const Vec<float> v = i.load(row) * inverse;
          i.store(own, i.load(own) + v * v);
        });
    }
  });
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t k = 0; k < terms; ++k) sizes[k] += squares[block * terms + k];
  const float most = std::max(largest(sizes.data(), terms), 1.f);
  for (float& size : sizes) size = std::sqrt(std::max(size / most, 1e-30f));
  return sizes;
}

}  // namespace stored_detail

// Fills all of `w` but its bias. Its factors start as whatever would level the rows' channels.
//
// A channel that the weight makes little of is often large in the rows. For floats, the factors
// move all of that difference to the rows, so no scaling of the channels changes the error. For
// integers they move half of it, which rounds real models best.
template <class Tile>
void pack_stored(Threads threads, const std::vector<StoredRow>& rows, int64_t terms,
                 PackedWeight w) {
  const int64_t outputs = rows.size(), stride = round_up(terms, kRotationStep);
  const auto shape = PackedShape::of<Tile>(outputs, terms);
  std::vector<float> inverses;
  if constexpr (Tile::kRotated) {
    inverses = stored_detail::column_sizes(threads, rows, terms);
    for (int64_t k = 0; k < terms; ++k) {
      w.factors[k] *= sign_at(k) * (Tile::kTerms == 1 ? inverses[k] : std::sqrt(inverses[k]));
      inverses[k] = 1 / w.factors[k];
    }
  }
  parallel_tasks(threads, shape.blocks, [&](int64_t block) {
    const int64_t first = block * kBlockColumns;
    std::vector<float> room((kBlockColumns + 1) * stride + kLine);
    const Matrix<float> wide{on_line(room.data()),
                             std::min<int64_t>(kBlockColumns, outputs - first),
                             Tile::kRotated ? shape.words : terms, stride};
    for (int64_t j = 0; j < wide.rows; ++j) {
      float* const row = wide[Tile::kRotated ? kBlockColumns : j];
      stored_detail::widen(rows[first + j], terms, row);
      if constexpr (Tile::kRotated) {
        const BalancedRow<false> balanced{{{(char*)row, 1}, 0}, nullptr, inverses.data(), terms};
        const auto [scale, excess] =
            rotate_to_words<Tile, true>(balanced, row, {(char*)wide[j], 1});
        w.scales[first + j] = scale, std::memcpy(w.excesses + first + j, &excess, sizeof excess);
      }
    }
    pack_weight<Tile>({1}, wide, w.words + shape.offset(block, 0));
  });
}

}  // namespace imkern::cpu
