// The launchers, for host code that is compiled without CUDA. csrc/cpu has the same formulas.
#pragma once

#include "contract.h"
#include "math/step.h"

namespace imkern::cuda {

// A stream of the current device.
struct Queue {
  void* stream;
  bool starts_early;  // while the kernel before it still runs, from sm_90 on
};

// A block holds a row of a norm in registers, kPack elements in each thread.
constexpr int kPack = 8, kMaxThreads = 512, kMaxWidth = kPack * kMaxThreads;

// Calls X(state, operand) for each pair of precisions. fp64 is for checking.
#define IMKERN_FOR_PRECISIONS(X) X(float, float) X(float, Half) X(float, BFloat16) X(double, double)

template <class O>
void gelu(Queue, Matrix<O> z, Matrix<O> m);
template <class O>
void gelu_vjp(Queue, Matrix<O> z, Matrix<O> dm, Matrix<O> dz);
template <class O>
void gelu_vjp_tangent(Queue, Matrix<O> z, Matrix<O> dm, Matrix<O> tz, Matrix<O> tdm, Matrix<O> tdz);

template <class T, class O>
void rotate(Queue, Matrix<O> qkv, Rotary<T>, T sign);

template <class T, class O>
void add_norm(Queue, Branches<T, O> s, Norm<T>, DualPrecision<T, O> y, Normed<T>);
template <class T, class O>
void add_norm_vjp(Queue, Normed<T>, Matrix<T> dy, Norm<T>, Branches<T, O> ds);
template <class T, class O>
void add_norm_jvp(Queue, Normed<T>, Branches<T, O> ts, Norm<T>, DualPrecision<T, O> ty,
                  Normed<T> tnormed);
template <class T, class O>
void add_norm_vjp_tangent(Queue, Normed<T>, Matrix<T> dy, Normed<T> tnormed, Matrix<T> tdy, Norm<T>,
                          Branches<T, O> tds);
template <class T, class O>
void residual(Queue, Branches<T, O> s, Matrix<T> h, Matrix<T> x, Norm<T>, math::Field<T>,
              Residual<T>, Normed<T>, Branches<T, O> ds);
template <class T, class O>
void residual_tangent(Queue, Normed<T>, Matrix<T> r, Branches<T, O> ts, Matrix<T> v, const T* k,
                      Norm<T>, math::Field<T>, Matrix<T> u, Normed<T> tnormed, Branches<T, O> tds);

template <class T, class O>
void pre_norm(Queue, Branches<T, O> s, Norm<T>, Branches<T, O> y, Normed<T>);
template <class T, class O>
void pre_norm_vjp(Queue, Normed<T>, Branches<T, O> dy, Norm<T>, Branches<T, O> ds);
template <class T, class O>
void pre_norm_jvp(Queue, Normed<T>, Branches<T, O> ts, Norm<T>, Branches<T, O> ty,
                  Normed<T> tnormed);
template <class T, class O>
void pre_norm_vjp_tangent(Queue, Normed<T>, Matrix<O> dy, Normed<T> tnormed, Branches<T, O> tdy,
                          Norm<T>, Branches<T, O> tds);

template <class T, class O>
void bare_residual(Queue, Matrix<T> y, Matrix<T> h, Matrix<T> x, math::Field<T>,
                   DualPrecision<T, O> r, T* squares);
template <class T, class O>
void bare_residual_tangent(Queue, Matrix<T> ty, Matrix<T> r, Matrix<T> v, const T* k,
                           math::Field<T>, DualPrecision<T, O> u);
template <class T, class O>
void explicit_step(Queue, Matrix<T> y, Matrix<T> x, math::Field<T>, DualPrecision<T, O> h);

template <class T, class O>
void fixed_step(Queue, Matrix<T> h, Matrix<T> r, Matrix<T> dh, math::Field<T>, T lr,
                DualPrecision<T, O> next);
template <class T, class O>
void polyak_step(Queue, Matrix<T> h, Residual<T>, Matrix<T> dh, math::Field<T>, T lr, Sequences,
                 DualPrecision<T, O> next, Polyak<T>);
template <class T, class O>
void polyak_step_vjp(Queue, Polyak<T>, Matrix<T> c, T lr, Sequences, DualPrecision<T, O> v, T* k);

// `partial` is scratch: one row for each band of rows that is summed on its own.
template <class T, class O>
void column_sums(Queue, T* into, Matrix<O> dy, Matrix<T> x, T scale, Matrix<T> partial);

template <class T>
void segment_outer(Queue, Matrix<T> e, Matrix<T> v, Sequences, Matrix<T> out);
template <class T>
void segment_products(Queue, Matrix<T> a, Matrix<T> b, Sequences down, Sequences across,
                      Matrix<T> out);
template <class T>
void segment_scale(Queue, Matrix<T> e, const T* alpha, Sequences, Matrix<T> out);

// An input has data in one of the two. An output may have in both.
template <class T, class O>
struct Either {
  Matrix<T> state;
  Matrix<O> operand;
};

template <class T, class O>
struct Sublayer {
  Matrix<O> branch;
  Norm<T> norm;
};

// last.norm(first.norm(skip + first.branch) + last.branch). Either sublayer may be absent.
template <class T, class O>
struct Deferred {
  int64_t rows, width;
  Either<T, O> skip;
  Sublayer<T, O> first, last;
};

// Rows for an int8 product, as in imkern/on_torch/kernels/int8.py. A word has kPack values.
struct Quantized {
  Matrix<int64_t> words;
  float* scales;
};

// H((y - origin) factors), where H mixes `group` channels. Without a last norm, y is the skip.
// The norm's results are those of `Inference::norm`, and each may be absent.
template <class T, class O>
void quantize(Queue, Deferred<T, O> y, Matrix<O> origin, const float* factors, int group,
              Matrix<O> unit, T* rstd, Matrix<T> total, Either<T, O> out, Quantized);

template <class T, class O>
struct Inference {
  static void norm(Queue, Deferred<T, O> y, Matrix<O> unit, T* rstd, Matrix<T> total,
                   Either<T, O> out);
  static void norm_vjp(Queue, Matrix<O> unit, const T* rstd, Matrix<O> dy, Matrix<O> dtotal,
                       Norm<T>, Matrix<O> ds);
  static void residual(Queue, Deferred<T, O> y, Matrix<T> h, Either<T, O> x, math::Field<T>,
                       Matrix<O> r, T* squares, Matrix<O> ds);
  static void explicit_step(Queue, Deferred<T, O> y, Either<T, O> x, math::Field<T>,
                            Either<T, O> h);
  static void slope(Queue, Matrix<O> r, Matrix<O> dh, math::Field<T>, Matrix<O> g, T* shares);
  static void update(Queue, Matrix<T> h, Matrix<O> g, const T* squares, const T* steepness,
                     const int64_t* owner, T lr, Either<T, O> next);
};

}  // namespace imkern::cuda
