// Rotary positions: element j of a head's first half and of its second turn together.
#pragma once

#include "math/portable.h"

namespace imkern::math {

template <class V>
struct Halves {
  V first, second;
};

// With `sin` negated, this is the transpose.
template <class V>
IMKERN_MATH Halves<V> rotated(Halves<V> x, V cos, V sin) {
  return {x.first * cos - x.second * sin, x.second * cos + x.first * sin};
}

}  // namespace imkern::math
