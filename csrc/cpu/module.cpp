// The Python module. Each function takes the contract's inputs, then the outputs to fill.
#include "cpu/anderson.h"
#include "cpu/arguments.h"
#include "cpu/gelu.h"
#include "cpu/sums.h"

namespace imkern::cpu {
namespace {

template <class A>
using Of = typename A::T;

void bind_products(py::module_& m) {
  // out (+)= scale * x w + bias, or with wᵀ if `transposed`.
  m.def("gemm", [](Object x, Object w, bool transposed, Object bias, Object scale, bool add,
                   Object out) {
    dispatch(out, [&](auto a) {
      using T = Of<decltype(a)>;
      const Matrix<T> left = a.matrix(x, kAny);
      require(left.cols > 0, "a product with at least one term");
      const Matrix<T> right =
          transposed ? view<T>(w, a.cols, left.cols).transposed() : view<T>(w, left.cols, a.cols);
      run(parallel_gemm<T>, left, right, a.matrix(out),
          Epilogue<T>{a.number(scale), add, bias.is_none() ? nullptr : a.per_column(bias)});
    });
  });
  m.def("transpose", [](Object x, Object out) {
    dispatch(x, [&](auto a) {
      using T = Of<decltype(a)>;
      run(parallel_transpose<T>, a.matrix(x), view<T>(out, a.cols, a.rows));
    });
  });
  m.def("column_sums", [](Object into, Object dy, Object x, Object scale) {
    dispatch(dy, [&](auto a) {
      using T = Of<decltype(a)>;
      run(column_sums<T>, a.per_column(into), a.matrix(dy), x.is_none() ? Matrix<T>{} : a.matrix(x),
          a.number(scale));
    });
  });
}

void bind_attention(py::module_& m) {
  m.def("attention", [](Object qkv, Object heads, Object out) {
    dispatch(qkv, [&](auto a) {
      const Heads h = a.heads(heads);
      run(attention<Of<decltype(a)>>, a.matrix(qkv), h, a.matrix(out.attr("context"), a.cols / 3),
          a.matrix(out.attr("lse"), h.number));
    });
  });
  m.def("attention_vjp", [](Object qkv, Object dcontext, Object heads, Object dqkv) {
    dispatch(qkv, [&](auto a) {
      run(attention_vjp<Of<decltype(a)>>, a.matrix(qkv), a.matrix(dcontext, a.cols / 3),
          a.heads(heads), a.matrix(dqkv));
    });
  });
  m.def("attention_jvp", [](Object qkv, Object tqkv, Object heads, Object tout) {
    dispatch(qkv, [&](auto a) {
      const Heads h = a.heads(heads);
      run(attention_jvp<Of<decltype(a)>>, a.matrix(qkv), a.matrix(tqkv), h,
          a.matrix(tout.attr("context"), a.cols / 3), a.matrix(tout.attr("lse"), h.number));
    });
  });
  m.def("attention_vjp_tangent", [](Object qkv, Object dcontext, Object tqkv, Object tdcontext,
                                    Object heads, Object tdqkv) {
    dispatch(qkv, [&](auto a) {
      run(attention_vjp_tangent<Of<decltype(a)>>, a.matrix(qkv), a.matrix(dcontext, a.cols / 3),
          a.matrix(tqkv), a.matrix(tdcontext, a.cols / 3), a.heads(heads), a.matrix(tdqkv));
    });
  });
}

void bind_gelu(py::module_& m) {
  m.def("gelu", [](Object z, Object out) {
    dispatch(z, [&](auto a) { run(gelu<Of<decltype(a)>>, a.matrix(z), a.matrix(out)); });
  });
  m.def("gelu_vjp", [](Object z, Object dm, Object dz) {
    dispatch(z, [&](auto a) {
      run(gelu_vjp<Of<decltype(a)>>, a.matrix(z), a.matrix(dm), a.matrix(dz));
    });
  });
  m.def("gelu_vjp_tangent", [](Object z, Object dm, Object tz, Object tdm, Object tdz) {
    dispatch(z, [&](auto a) {
      run(gelu_vjp_tangent<Of<decltype(a)>>, a.matrix(z), a.matrix(dm), a.matrix(tz), a.matrix(tdm),
          a.matrix(tdz));
    });
  });
}

void bind_norm(py::module_& m) {
  m.def("add_norm", [](Object s, Object norm, Object y, Object normed) {
    dispatch(y, [&](auto a) {
      run(add_norm<Of<decltype(a)>>, a.split(s), a.norm(norm), a.matrix(y), a.normed(normed));
    });
  });
  m.def("add_norm_vjp", [](Object normed, Object dy, Object norm, Object ds) {
    dispatch(dy, [&](auto a) {
      run(add_norm_vjp<Of<decltype(a)>>, a.normed(normed), a.matrix(dy), a.norm(norm), a.split(ds));
    });
  });
  m.def("add_norm_jvp", [](Object normed, Object ts, Object norm, Object ty, Object tnormed) {
    dispatch(ty, [&](auto a) {
      run(add_norm_jvp<Of<decltype(a)>>, a.normed(normed), a.split(ts), a.norm(norm), a.matrix(ty),
          a.normed(tnormed));
    });
  });
  m.def("add_norm_vjp_tangent", [](Object normed, Object dy, Object tnormed, Object tdy,
                                   Object norm, Object tds) {
    dispatch(dy, [&](auto a) {
      run(add_norm_vjp_tangent<Of<decltype(a)>>, a.normed(normed), a.matrix(dy), a.normed(tnormed),
          a.matrix(tdy), a.norm(norm), a.split(tds));
    });
  });
  m.def("residual", [](Object s, Object h, Object x, Object norm, Object field, Object out,
                       Object normed, Object ds) {
    dispatch(h, [&](auto a) {
      run(residual<Of<decltype(a)>>, a.split(s), a.matrix(h), a.matrix(x), a.norm(norm),
          a.field(field), a.matrix(out.attr("r")), a.per_row(out.attr("squares")), a.normed(normed),
          a.split(ds));
    });
  });
  m.def("residual_tangent", [](Object normed, Object r, Object ts, Object v, Object k, Object norm,
                               Object field, Object u, Object tnormed, Object tds) {
    dispatch(r, [&](auto a) {
      run(residual_tangent<Of<decltype(a)>>, a.normed(normed), a.matrix(r), a.split(ts),
          a.matrix(v), k.is_none() ? nullptr : a.per_row(k), a.norm(norm), a.field(field),
          a.matrix(u), a.normed(tnormed), a.split(tds));
    });
  });
}

void bind_step(py::module_& m) {
  m.def("fixed_step", [](Object h, Object r, Object dh, Object field, Object lr, Object next) {
    dispatch(h, [&](auto a) {
      run(fixed_step<Of<decltype(a)>>, a.matrix(h), a.matrix(r), a.matrix(dh), a.field(field),
          a.number(lr), a.matrix(next));
    });
  });
  m.def("polyak_step", [](Object h, Object residual, Object dh, Object field, Object lr,
                          Object sequences, Object next, Object step) {
    dispatch(h, [&](auto a) {
      run(polyak_step<Of<decltype(a)>>, a.matrix(h), a.matrix(residual.attr("r")),
          a.per_row(residual.attr("squares")), a.matrix(dh), a.field(field), a.number(lr),
          a.sequences(sequences), a.matrix(next), a.polyak(step));
    });
  });
  m.def("polyak_step_vjp", [](Object step, Object c, Object lr, Object sequences, Object v,
                              Object k) {
    dispatch(c, [&](auto a) {
      run(polyak_step_vjp<Of<decltype(a)>>, a.polyak(step), a.matrix(c), a.number(lr),
          a.sequences(sequences), a.matrix(v), a.per_row(k));
    });
  });
  m.def("anderson_step", [](Object h, Object x, Object y, Object field, Object r, Object z,
                            Object gram, uint32_t number, Object tol, Object sequences,
                            Object next) {
    bool all_stopped;
    dispatch(h, [&](auto a) {
      using T = Of<decltype(a)>;
      const Sequences s = a.sequences(sequences);
      const int64_t rows = math::kMemory * a.rows;
      const History<T> history{view<T>(r, rows, a.cols), view<T>(z, rows, a.cols),
                               view<T>(gram, s.count, math::kMemory * math::kMemory)};
      run(anderson_step<T>, a.matrix(h), a.matrix(x), a.matrix(y), a.field(field), history, number,
          a.number(tol), s, a.matrix(next), &all_stopped);
    });
    return all_stopped;
  });
}

}  // namespace

PYBIND11_MODULE(imkern_cpu, m) {
  import_torch();
  bind_products(m);
  bind_attention(m);
  bind_gelu(m);
  bind_norm(m);
  bind_step(m);
}

}  // namespace imkern::cpu
