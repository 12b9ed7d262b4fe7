// The bindings that only the `cpu` back end has.
#include "cpu/activations.h"
#include "cpu/anderson.h"
#include "cpu/attention.h"
#include "cpu/backend.h"
#include "cpu/first_rows.h"
#include "cpu/segments.h"
#include "cpu/sums.h"
#include "python/segments.h"

namespace imkern::cpu {
namespace {

using namespace python;

template <class T>
Heads read_heads(const Arguments<T>& of_qkv, Object h, Object instructions) {
  const int64_t number = h.attr("number").cast<int64_t>(), width = of_qkv.cols;
  require(number > 0 && number <= width && width % (3 * number) == 0,
          "heads that divide the width");
  Heads heads{of_qkv.sequences(h.attr("sequences")), number, of_qkv.dropout(h.attr("dropout")),
              nullptr, 0};
  if (const py::object window = h.attr("window"); !window.is_none()) {
    heads.places = of_qkv.template view<int64_t>(window.attr("places"), 1, of_qkv.rows).data;
    heads.radius = window.attr("radius").cast<uint32_t>();
  }
  if (!instructions.is_none()) {
    const auto found = rounding_products().find(instructions.cast<std::string>());
    require(found != rounding_products().end(), "known instructions for bf16");
    heads.rounding = found->second;
  }
  return heads;
}

template <class T>
Relative<T> read_relative(const Arguments<T>& of_qkv, Object heads) {
  const py::object r = heads.attr("relative");
  if (r.is_none()) return {};
  require(heads.attr("window").is_none(), "no window with relative positions");
  const Matrix<int64_t> buckets = of_qkv.template view<int64_t>(r.attr("buckets"), 1, kAny);
  const auto table = [&](Object owner, const char* name, int64_t height, int64_t width) {
    const py::object given = owner.attr(name);
    return given.is_none() ? Matrix<T>{} : of_qkv.template view<T>(given, height, width);
  };
  Relative<T> relative{of_qkv.number(r.attr("scale")),
                       buckets,
                       table(r, "bias", kAny, heads.attr("number").cast<uint32_t>()),
                       table(r, "keys", of_qkv.cols / 3, kAny),
                       table(r, "queries", of_qkv.cols / 3, kAny),
                       of_qkv.template view<int64_t>(r.attr("places"), 1, of_qkv.rows).data};
  if (const py::object into = r.attr("into"); !into.is_none()) {
    const auto like = [&](const char* name, Matrix<T> own) {
      return own.data ? table(into, name, own.rows, own.cols) : own;
    };
    relative.into = {like("bias", relative.bias), like("keys", relative.keys),
                     like("queries", relative.queries), of_qkv.number(into.attr("scale"))};
  }
  require(relative.is_sound(), "a bucket for each distance, and an entry for each bucket");
  return relative;
}

void bind_products(py::module_& m) {
  // out (+)= scale * x w + bias + skip, or with wᵀ if `transposed`. `activated` gets its GELU.
  m.def("gemm", [](Object x, Object w, bool transposed, Object bias, Object scale, bool add,
                   Object skip, Object activated, Object out) {
    Backend::dispatch(out, [&](auto a) {
      using T = typename decltype(a)::T;
      const Matrix<T> left = a.state(x, kAny);
      require(left.cols > 0, "a product with at least one term");
      const Matrix<T> right = transposed ? a.template view<T>(w, a.cols, left.cols).transposed()
                                         : a.template view<T>(w, left.cols, a.cols);
      Backend::run(a, parallel_gemm<T>, left, right, a.state(out),
                   Epilogue<T>{a.number(scale), add, bias.is_none() ? nullptr : a.per_column(bias)},
                   Finish<T>{a.optional(skip), a.optional(activated)});
    });
  });
  m.def("transpose", [](Object x, Object out) {
    Backend::dispatch(x, [&](auto a) {
      using T = typename decltype(a)::T;
      Backend::run(a, parallel_transpose<T>, a.state(x), a.template view<T>(out, a.cols, a.rows));
    });
  });
  m.def("column_sums", [](Object into, Object dy, Object x, Object scale) {
    Backend::dispatch(dy, [&](auto a) {
      using T = typename decltype(a)::T;
      Backend::run(a, column_sums<T>, a.per_column(into), a.state(dy), a.optional(x),
                   a.number(scale));
    });
  });
}

// With `instructions`, attention multiplies in bf16 by those.
void bind_attention(py::module_& m) {
  m.def("attention", [](Object qkv, Object heads, Object instructions, Object out) {
    Backend::dispatch(qkv, [&](auto a) {
      const Heads h = read_heads(a, heads, instructions);
      Backend::run(a, IMKERN_KERNEL(attention), a.state(qkv), h,
                   a.state(out.attr("context"), a.cols / 3), a.state(out.attr("lse"), h.number),
                   read_relative(a, heads));
    });
  });
  m.def("attention_vjp", [](Object qkv, Object dcontext, Object heads, Object instructions,
                            Object dqkv) {
    Backend::dispatch(qkv, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(attention_vjp), a.state(qkv), a.state(dcontext, a.cols / 3),
                   read_heads(a, heads, instructions), a.state(dqkv), read_relative(a, heads));
    });
  });
  m.def("attention_jvp", [](Object qkv, Object tqkv, Object heads, Object instructions,
                            Object tout) {
    Backend::dispatch(qkv, [&](auto a) {
      const Heads h = read_heads(a, heads, instructions);
      Backend::run(a, IMKERN_KERNEL(attention_jvp), a.state(qkv), a.state(tqkv), h,
                   a.state(tout.attr("context"), a.cols / 3), a.state(tout.attr("lse"), h.number),
                   read_relative(a, heads));
    });
  });
  m.def("attention_vjp_tangent", [](Object qkv, Object dcontext, Object tqkv, Object tdcontext,
                                    Object heads, Object instructions, Object tdqkv) {
    Backend::dispatch(qkv, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(attention_vjp_tangent), a.state(qkv),
                   a.state(dcontext, a.cols / 3), a.state(tqkv), a.state(tdcontext, a.cols / 3),
                   read_heads(a, heads, instructions), a.state(tdqkv), read_relative(a, heads));
    });
  });
}

template <class Arguments>
int64_t activated_width(const Arguments& of_z, bool gated) {
  require(!gated || of_z.cols % 2 == 0, "a gate for each input");
  return of_z.cols / (1 + gated);
}

void bind_activations(py::module_& m) {
  using Name = std::string_view;
  m.def("activate", [](Object z, Name name, bool gated, Object dropout, Object out) {
    Backend::dispatch(z, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(activate), a.state(z), name,
                   a.state(out, activated_width(a, gated)), a.dropout(dropout));
    });
  });
  m.def("activate_vjp", [](Object z, Object dm, Name name, bool gated, Object dropout, Object dz) {
    Backend::dispatch(z, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(activate_vjp), a.state(z),
                   a.state(dm, activated_width(a, gated)), name, a.state(dz), a.dropout(dropout));
    });
  });
  m.def("activate_jvp", [](Object z, Object tz, Name name, bool gated, Object dropout, Object tm) {
    Backend::dispatch(z, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(activate_jvp), a.state(z), a.state(tz), name,
                   a.state(tm, activated_width(a, gated)), a.dropout(dropout));
    });
  });
  m.def("activate_vjp_tangent", [](Object z, Object dm, Object tz, Object tdm, Name name,
                                   bool gated, Object dropout, Object tdz) {
    Backend::dispatch(z, [&](auto a) {
      const int64_t width = activated_width(a, gated);
      Backend::run(a, IMKERN_KERNEL(activate_vjp_tangent), a.state(z), a.state(dm, width),
                   a.state(tz), a.state(tdm, width), name, a.state(tdz), a.dropout(dropout));
    });
  });
}

void bind_first_rows(py::module_& m) {
  m.def("first_rows", [](Object x, Object sequences, Object out) {
    Backend::dispatch(x, [&](auto a) {
      using T = typename decltype(a)::T;
      const Sequences s = a.sequences(sequences);
      Backend::run(a, first_rows<T>, a.state(x), s, a.template view<T>(out, s.count, a.cols));
    });
  });
}

void bind_anderson(py::module_& m) {
  m.def("anderson_step",
        [](Object h, Object x, Object y, Object field, Object r, Object z, Object gram,
           uint32_t number, Object tol, Object sequences, Object next) {
          bool all_stopped = false;
          Backend::dispatch(h, [&](auto a) {
            using T = typename decltype(a)::T;
            using math::kMemory;
            const Sequences s = a.sequences(sequences);
            const History<T> history{a.template view<T>(r, kMemory * a.rows, a.cols),
                                     a.template view<T>(z, kMemory * a.rows, a.cols),
                                     a.template view<T>(gram, s.count, kMemory * kMemory)};
            Backend::run(a, anderson_step<T>, a.state(h), a.state(x), a.state(y), a.field(field),
                         history, number, a.number(tol), s, a.state(next), &all_stopped);
          });
          return all_stopped;
        });
}

}  // namespace

void bind_others(pybind11::module_& m) {
  bind_products(m);
  bind_attention(m);
  bind_activations(m);
  bind_first_rows(m);
  bind_anderson(m);
  python::bind_segments<Backend>(m);
}

}  // namespace imkern::cpu
