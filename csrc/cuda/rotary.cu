// Turns each head of q and k by its token's angles, in place. A `sign` of -1 turns them back.
#include "cuda/device.cuh"
#include "math/rotary.h"

namespace imkern::cuda {
namespace {

constexpr int kThreads = 128;

// A thread has one pack of each half of a head.
template <class T, class O>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(Matrix<O> qkv, Rotary<T> rotary, T sign, int heads, int packs) {
  const int64_t row = blockIdx.x, half = rotary.cos.cols;
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  if (thread >= heads * packs) return;
  const Columns at(thread % packs, half);
  O* const head = qkv[row] + thread / packs * 2 * half;
  const Pack<T> cos = at.load(rotary.cos[row]), sin = at.load(rotary.sin[row]);
  const Pack<T> first = at.load(head), second = at.load(head + half);
  const auto turned = [&](int i) {
    return math::rotated<T>({first[i], second[i]}, cos[i], sign * sin[i]);
  };
  at.store(head, generate([&](int i) { return turned(i).first; }));
  at.store(head + half, generate([&](int i) { return turned(i).second; }));
}

}  // namespace

template <class T, class O>
void rotate(Queue queue, Matrix<O> qkv, Rotary<T> rotary, T sign) {
  const int heads = qkv.cols / 3 / rotary.cos.cols;  // those of q and those of k
  const int packs = ceil_div(rotary.cos.cols, kPack);
  launch(queue, rotate_kernel<T, O>, qkv.rows, ceil_div(heads * packs, kThreads), kThreads, qkv,
         rotary, sign, heads, packs);
}

#define INSTANTIATE(T, O) template void rotate(Queue, Matrix<O>, Rotary<T>, T);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
