// The bindings of packed products.
#include <pybind11/stl.h>

#include "cpu/amx.h"
#include "cpu/backend.h"
#include "cpu/packed_attention.h"
#include "cpu/program.h"
#include "cpu/scaled.h"
#include "cpu/trial.h"
#include "python/buffers.h"

#if defined(IMKERN_EMULATED_AMX)  // names a header of the tests', with an Amx in software
#include IMKERN_EMULATED_AMX
#endif

namespace imkern::cpu {
namespace {

using namespace python;
using Floats = Arguments<float>;

// Of matrices that lie one below the other. numpy has no bf16, so that comes as uint16.
StoredRows stored_rows(Buffers& held, const std::vector<py::buffer>& blocks, int64_t terms) {
  std::vector<StoredRow> rows;
  for (const py::buffer& block : blocks) {
    const py::buffer_info& info = held.hold(block);
    const size_t type = std::string_view("feH").find(info.format.back());
    require(type != std::string_view::npos && info.format[0] != '>' && info.ndim == 2 &&
                info.shape[1] == terms,
            "matrices of one width, in 16 or 32 bits");
    for (int64_t i = 0; i < info.shape[0]; ++i)
      rows.push_back({StoredRow::Type(type), static_cast<char*>(info.ptr) + i * info.strides[0],
                      info.strides[1]});
  }
  return {rows, int64_t(rows.size()), terms};
}

template <class Tile>
int64_t size(uint32_t outputs, uint32_t terms) {
  require(outputs > 0 && terms > 0, "a product with at least one term");
  return PackedShape::of<Tile>(outputs, terms).size();
}

// A submodule with one kind of instruction's products on tensors. Words are viewed as fp32,
// whatever they hold.
template <class Tile>
py::module_ bind_live(py::module_& parent, const char* name) {
  constexpr bool kScaled = Tile::kScaled, kRotated = Tile::kRotated;
  py::module_ m = parent.def_submodule(name);
  m.attr("block_columns") = kBlockColumns, m.attr("group") = Tile::kGroup;
  m.attr("scaled") = kScaled;
  m.def("converted_width", [](uint32_t terms) { return converted_width<Tile>(terms); });
  m.def("size", size<Tile>);
  const auto live = [=](const Floats& a, const py::tuple& packed, int64_t outputs, int64_t terms) {
    require(packed.size() == 5, "the five arrays of a packed weight");
    const auto array = [&](int number, int64_t size, bool needed) -> float* {
      return needed ? a.view<float>(packed[number], 1, size).data : nullptr;
    };
    const int64_t columns = round_up(outputs, kBlockColumns);
    return PackedWeight{array(0, size<Tile>(outputs, terms), true),
                        array(1, columns, !packed[1].is_none()), array(2, columns, kScaled),
                        array(3, columns, kScaled), array(4, terms, kRotated)};
  };
  // A live `weight` is [outputs, terms], or the transpose of that. Balancing reads it once more,
  // which a gradient is not worth.
  m.def("pack", [=](Object weight, bool transposed, const py::tuple& packed) {
    const Floats a(weight);
    const auto pack = [&](auto given) {
      const auto from = transposed ? given.transposed() : given;
      const PackedWeight w = live(a, packed, from.rows, from.cols);
      Backend::run(a, [&](Threads threads) {
        if constexpr (kRotated) pack_stored<Tile>(threads, from, w, !transposed);
        else if constexpr (kScaled) pack_scaled<Tile>(threads, from, w);
        else pack_weight<Tile>(threads, from, w.words);
      });
    };
    if constexpr (!kScaled && Tile::kTerms == 2)
      if (has_dtype<BFloat16>(weight)) return pack(a.view<BFloat16>(weight, kAny, kAny));
    pack(a.view<float>(weight, kAny, kAny));
  });
  // out = scale * x wᵀ + bias + skip, or with xᵀ. `activated` gets its GELU. `scratch` takes the
  // converted rows, which plain fp32 needs only for xᵀ.
  m.def("gemm", [=](Object x, bool transposed, Object scratch, const py::tuple& packed, float scale,
                    Object skip, Object activated, Object out) {
    const Floats a(out);
    const Matrix<float> left =
        transposed ? a.view<float>(x, kAny, a.rows).transposed() : a.state(x, kAny);
    require(Tile::kParts == 1 || !transposed, "a plain product");
    const PackedWeight w = live(a, packed, a.cols, left.cols);
    const bool converts = kRotated || Tile::kTerms > 1 || transposed;
    WordRows rows{left.data, a.rows, left.row_stride};
    if (const int64_t width = converted_width<Tile>(left.cols); converts)
      rows = {a.view<float>(scratch, 1, round_up(a.rows, Tile::kGroup) * width).data, a.rows, width,
              Tile::kGroup};
    const Results to{a.state(out), {a.optional(skip), a.optional(activated)}, false, scale};
    Backend::run(a, [&](Threads threads) {
      if constexpr (kScaled && !kRotated) convert_scaled<Tile>(threads, left, rows);
      else if (transposed) convert_transposed<Tile>(threads, left, w.factors, rows);
      else if (converts) convert_rows<Tile>(threads, left, {}, w.factors, rows);
      packed_gemm<Tile>(threads, rows, left.cols, w, to);
    });
  });
  return m;
}

// The same, with what a frozen model needs.
template <class Tile>
void bind_packed(py::module_& parent, const char* name) {
  constexpr bool kRotated = Tile::kRotated, kNativeFloats = !kRotated && Tile::kParts == 1;
  py::module_ m = bind_live<Tile>(parent, name);
  m.def("trial_error", [=](uint8_t rows, uint16_t terms, uint8_t outputs) {
    return size<Tile>(outputs, terms), trial_error<Tile>(rows, terms, outputs);
  });
  m.def("pack_stored", [=](const std::vector<py::buffer>& blocks, uint32_t terms, uint16_t threads,
                           const py::buffer& words, const py::buffer& scales,
                           const py::buffer& excesses, const py::buffer& factors) {
    Buffers held;
    const StoredRows from = stored_rows(held, blocks, terms);
    const auto room = [&](const py::buffer& array, int64_t least) {
      return held.contiguous<float>(array, least).data;
    };
    const PackedWeight w{room(words, size<Tile>(from.rows, terms)), nullptr,
                         room(scales, from.rows), room(excesses, from.rows), room(factors, terms)};
    const py::gil_scoped_release unlocked;
    pack_stored<Tile>({threads}, from, w);
  });
  step_kernels()[std::string("convert ") + name] = [](Threads threads, Operand a) {
    convert_rows<Tile>(threads, a["x"].activations(), a["origin"], a["reader"]["factors"],
                       a["y"].words<Tile>());
  };
  step_kernels()[std::string("product ") + name] = [](Threads threads, Operand a) {
    const Operand w = a["matrix"];
    float* const bias = w["bias"];
    packed_gemm<Tile>(
        threads, a["x"].words<Tile>(), a["x"].width(),
        {w["words"], a["bias"].number() ? bias : nullptr, w["scales"], w["excesses"], w["factors"]},
        {a["y"].activations(), {a["skip"], a["activated"]}, a["approximate_gelu"].number() != 0},
        a["next"]);
  };
  if constexpr (kNativeFloats && Tile::kTerms > 1) {
    rounding_products()[name] = gemm_on_tiles<Tile>;
    step_kernels()[std::string("attention_vjp ") + name] = [](Threads threads, Operand a) {
      Heads heads = a["heads"];
      heads.rounding = gemm_on_tiles<Tile>;
      attention_vjp<float>(threads, a["qkv"], a["dcontext"], heads, a["dqkv"],
                           a["heads"]["relative"]);
    };
  }
  if constexpr (kNativeFloats || (kRotated && Tile::kTerms == 2 && !Tile::kWinograd)) {
    step_kernels()[std::string("attention ") + name] = [](Threads threads, Operand a) {
      const Activations qkv = a["qkv"].activations();
      const Heads heads = a["heads"];
      const Relative<float> relative = a["heads"]["relative"];
      if (relative.buckets.data && !threads.team)  // as a program is made
        require(relative.is_sound(PackedHead<Tile>::words(qkv.cols / 3 / heads.number)),
                "an entry for each bucket");
      require(!kRotated || !(relative.keys.data || relative.queries.data),
              "floats for position tables");
      packed_attention<Tile>(threads, qkv, heads, relative, a["out"]["context"].activations());
    };
  }
}

void bind_instructions(py::module_ m) {
  bind_packed<VectorTile<FmaDot>>(m, "fp32");
  bind_packed<VectorTile<WideningDot>>(m, "portable_bf16");
  bind_packed<VectorTile<PortableDot<SignedBytes>>>(m, "portable_int8");
  bind_packed<VectorTile<PortableDot<Shorts>>>(m, "portable_int16");
#if defined(__aarch64__)
  bind_packed<VectorTile<ArmDot>>(m, "dot");
#endif
#if defined(__AVX2__)
  bind_packed<VectorTile<PairsDot>>(m, "avx2");
  bind_packed<VectorTile<ShortPairsDot>>(m, "avx2_int16");
#endif
#if defined(IMKERN_NEW_INSTRUCTIONS)
  constexpr bool kWide = kVectorBytes == 64;
  bind_packed<VectorTile<VnniDot<UnsignedBytes>>>(m, kWide ? "avx512_vnni" : "avx_vnni");
  bind_packed<VectorTile<VnniDot<Shorts>>>(m, kWide ? "avx512_vnni_int16" : "avx_vnni_int16");
#endif
#if defined(IMKERN_NEW_INSTRUCTIONS) && defined(__AVX512BW__)
  bind_packed<VectorTile<Bf16Dot>>(m, "avx512_bf16");
  bind_packed<VectorTile<Winograd<FmaDot, float>>>(m, "winograd_fp32");
  using WinogradShorts = Winograd<VnniDot<Shorts>, int16_t, 16383, 16383>;
  bind_packed<VectorTile<WinogradShorts>>(m, "winograd_int16");
  bind_live<VectorTile<Unrotated<WinogradShorts>>>(m, "unrotated_int16");
  bind_packed<VectorTile<Winograd<VnniDot<UnsignedBytes>, int8_t, 63, 64, 128>>>(m,
                                                                                 "winograd_int8");
#endif
#if defined(IMKERN_EMULATED_AMX) || defined(IMKERN_AMX)
#if defined(IMKERN_EMULATED_AMX)
  using Amx = EmulatedAmx;
#endif
  m.def("enable_amx", Amx::enable);
  bind_packed<AmxTile<UnsignedBytes, Amx>>(m, "amx_int8");
  bind_packed<AmxTile<Bf16Words, Amx>>(m, "amx_bf16");
#endif
}

}  // namespace

void bind_products_on_packed_weights(pybind11::module_& m) {
  bind_instructions(m.def_submodule("packed"));
}

}  // namespace imkern::cpu
