// A small packed product against its definition, to try out an instruction.
#pragma once

#include <random>

#include "cpu/stored.h"

namespace imkern::cpu {

// The values that a product multiplies for one of its rows.
template <class Tile, bool IsWeight>
std::vector<double> held_values(float* row, const std::vector<float>& factors) {
  const int64_t terms = factors.size();
  if constexpr (std::is_integral_v<typename Tile::Sum>) {
    using Plain = RotatedWords<typename Tile::Term, Tile::kRowTop, Tile::kWeightTop>;
    std::vector<typename Tile::Term> words(round_up(terms, kRotationStep));
    const BalancedRow<false> balanced{{{(char*)row, 1}, 0}, nullptr, factors.data(), terms};
    const float unit = rotate_to_words<Plain, IsWeight>(balanced, {(char*)words.data(), 1}).scale;
    std::vector<double> values(words.begin(), words.end());
    for (double& value : values) value *= unit;
    return values;
  } else {
    return {row, row + terms};
  }
}

// The relative RMS error against sums in fp64. The values are whole numbers, which bf16 holds.
template <class Tile>
double trial_error(int64_t rows, int64_t terms, int64_t outputs) {
  const int64_t width = converted_width<Tile>(terms), columns = round_up(outputs, kBlockColumns);
  std::vector<float> x(rows * terms), w(outputs * terms), y(rows * outputs);
  std::minstd_rand random;
  for (float& value : x) value = random() % 4;
  for (float& value : w) value = int(random() % 7) - 3;
  std::vector<float> words(PackedShape::of<Tile>(outputs, terms).size() + kLine);
  std::vector<float> scales(columns), excesses(columns), f(terms, 1);
  std::vector<float> room((rows + 2 * kLine) * width);
  const PackedWeight packed{on_line(words.data()), nullptr, scales.data(), excesses.data(),
                            f.data()};
  const WordRows converted{on_line(room.data()), rows, width, Tile::kGroup};
  pack_stored<Tile>({1}, Matrix<float>{w.data(), outputs, terms, terms}, packed);
  convert_rows<Tile>({1}, Matrix<float>{x.data(), rows, terms, terms}, {}, f.data(), converted);
  packed_gemm<Tile>({1}, converted, terms, packed,
                    {Matrix<float>{y.data(), rows, outputs, outputs}});

  std::vector<std::vector<double>> left;
  for (int64_t i = 0; i < rows; ++i) left.push_back(held_values<Tile, false>(&x[i * terms], f));
  for (float& factor : f) factor = 1 / factor;
  double wrong = 0, size = 0;
  for (int64_t j = 0; j < outputs; ++j) {
    const auto right = held_values<Tile, true>(&w[j * terms], f);
    for (int64_t i = 0; i < rows; ++i) {
      const double truth = dot(left[i].data(), right.data(), right.size());
      wrong += std::pow(y[i * outputs + j] - truth, 2), size += truth * truth;
    }
  }
  return std::sqrt(wrong / size);
}

}  // namespace imkern::cpu
