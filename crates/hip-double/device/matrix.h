// WMMA in the register layouts of RDNA3 and RDNA4, and the packed dot products.
// The real compiler has already refused a builtin that the target lacks.

namespace model {

template <class T, int count> using Vector = T __attribute__((ext_vector_type(count)));

// D = A B + C, all 16 by 16. Lane `l` holds row `l % 16` of A, and column `l % 16` of B, C and D.
//
//           values of A and B in a lane                 element `e` of C and D is row
//   RDNA3   all 16, the same in both half-waves         2 e + l / 16
//   RDNA4   8: the half-waves split them                8 (l / 16) + e
template <class Sum, int held> struct Wmma {
  static constexpr bool rdna3 = held == 16;
  Vector<Sum, held> a, b;
  Vector<Sum, 8> sums;

  static const char *run(Thread *wave, Mask active) {
    if (active != 0xffffffff)
      return "WMMA needs all 32 lanes of a wave, and some have returned or are on another branch";
    Sum a[16][16];
    Vector<Sum, 16> b[16], product[16];
    for (int l = 0; l < (rdna3 ? 16 : 32); l++) {
      auto lane = (Wmma *)wave[l].operands;
      if (rdna3 && __builtin_memcmp(lane, wave[l + 16].operands, sizeof lane->a + sizeof lane->b))
        return "RDNA3's WMMA needs the same inputs in both half-waves, and they differ";
      for (int i = 0, k = l / 16 * held; i < held; i++, k++) {
        a[l % 16][k] = ((Sum *)&lane->a)[i];
        ((Sum *)&b[k])[l % 16] = ((Sum *)&lane->b)[i];
      }
    }
    for (int row = 0; row < 16; row++) {
      Vector<Sum, 16> sum = 0;
#pragma unroll
      for (int k = 0; k < 16; k++)
        sum += a[row][k] * b[k];
      product[row] = sum;
    }
    for (int l = 0; l < 32; l++) {
      auto sums = (Sum *)&((Wmma *)wave[l].operands)->sums;
#pragma unroll
      for (int e = 0; e < 8; e++)
        sums[e] += ((Sum *)&product[rdna3 ? 2 * e + l / 16 : l / 16 * 8 + e])[l % 16];
    }
    return nullptr;
  }

  template <class Input> MODEL Vector<Sum, 8> multiply(Input a, Input b, Vector<Sum, 8> c) {
    Wmma operands{__builtin_convertvector(a, Vector<Sum, held>),
                  __builtin_convertvector(b, Vector<Sum, held>), c};
    // The last site of all, so that lanes on other branches catch up first.
    join(run, &operands, ~0ul);
    return operands.sums;
  }
};

template <int count, class Packed> MODEL Vector<int, count> unpack(bool is_signed, Packed bytes) {
  return is_signed ? __builtin_convertvector(bits<Vector<signed char, count>>(bytes), Vector<int, count>)
                   : __builtin_convertvector(bits<Vector<unsigned char, count>>(bytes), Vector<int, count>);
}

MODEL int dot4(bool a_signed, int a, bool b_signed, int b) {
  return __builtin_reduce_add(unpack<4>(a_signed, a) * unpack<4>(b_signed, b));
}

typedef Vector<float, 8> Floats;
typedef Vector<int, 8> Ints;

} // namespace model

MODEL model::Floats __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(model::Vector<_Float16, 16> a,
                                                               model::Vector<_Float16, 16> b,
                                                               model::Floats c) {
  return model::Wmma<float, 16>::multiply(a, b, c);
}

MODEL model::Floats __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(model::Vector<_Float16, 8> a,
                                                                     model::Vector<_Float16, 8> b,
                                                                     model::Floats c) {
  return model::Wmma<float, 8>::multiply(a, b, c);
}

MODEL model::Ints __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(bool a_signed, model::Vector<int, 4> a,
                                                             bool b_signed, model::Vector<int, 4> b,
                                                             model::Ints c, bool clamp) {
  using namespace model;
  Ints product = Wmma<int, 16>::multiply(unpack<16>(a_signed, a), unpack<16>(b_signed, b), 0);
  return clamp ? __builtin_elementwise_add_sat(product, c) : product + c;
}

MODEL model::Ints __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(bool a_signed, model::Vector<int, 2> a,
                                                                   bool b_signed, model::Vector<int, 2> b,
                                                                   model::Ints c, bool clamp) {
  using namespace model;
  Ints product = Wmma<int, 8>::multiply(unpack<8>(a_signed, a), unpack<8>(b_signed, b), 0);
  return clamp ? __builtin_elementwise_add_sat(product, c) : product + c;
}

MODEL int __builtin_amdgcn_sudot4(bool a_signed, int a, bool b_signed, int b, int c, bool clamp) {
  int product = model::dot4(a_signed, a, b_signed, b);
  return clamp ? __builtin_elementwise_add_sat(product, c) : product + c;
}

MODEL int __builtin_amdgcn_sdot4(int a, int b, int c, bool clamp) {
  return __builtin_amdgcn_sudot4(true, a, true, b, c, clamp);
}

MODEL unsigned __builtin_amdgcn_udot4(unsigned a, unsigned b, unsigned c, bool clamp) {
  unsigned product = model::dot4(false, a, false, b);
  return clamp ? __builtin_elementwise_add_sat(product, c) : product + c;
}
