// The headers in this folder hold arithmetic only: no loops over rows, and no threads. `V` is one
// number on a GPU and a vector of them on a CPU; `T` is one number on both. Names follow
// imkern/runtime/contract.py: dy is a cotangent, ty a tangent, tdy the tangent of a cotangent.
#pragma once

#if defined(__CUDACC__)
#define IMKERN_MATH __host__ __device__ __forceinline__
#else
#define IMKERN_MATH inline __attribute__((always_inline))
#endif
