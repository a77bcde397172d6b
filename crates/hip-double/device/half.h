// Half precision, alone and in pairs. Each operation rounds to half precision, as on a card.

typedef _Float16 __half, half;

typedef struct alignas(4) __half2 {
  __half x, y;
} half2;

MODEL float __half2float(__half x) { return x; }
MODEL __half __float2half(float x) { return x; }
MODEL __half __float2half_rn(float x) { return x; }
MODEL unsigned short __half_as_ushort(__half x) { return model::bits<unsigned short>(x); }
MODEL __half __ushort_as_half(unsigned short x) { return model::bits<__half>(x); }

MODEL __half2 __halves2half2(__half x, __half y) { return {x, y}; }
MODEL __half2 make_half2(__half x, __half y) { return {x, y}; }
MODEL __half2 __half2half2(__half x) { return {x, x}; }
MODEL __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
MODEL __half2 __float2half2_rn(float x) { return __half2half2(x); }
MODEL __half __low2half(__half2 pair) { return pair.x; }
MODEL __half __high2half(__half2 pair) { return pair.y; }
MODEL float __low2float(__half2 pair) { return pair.x; }
MODEL float __high2float(__half2 pair) { return pair.y; }

#define UNARY(single, paired, function)                                                                      \
  MODEL __half single(__half a) { return function(float(a)); }                                               \
  MODEL __half2 paired(__half2 a) { return {single(a.x), single(a.y)}; }
#define MATHS(name) UNARY(h##name, h2##name, name)
MATHS(exp) MATHS(exp2) MATHS(log) MATHS(log2) MATHS(sin) MATHS(cos) MATHS(sqrt) MATHS(rsqrt)
MATHS(floor) MATHS(ceil) MATHS(trunc) MATHS(rint)
UNARY(hrcp, h2rcp, 1 /)
UNARY(__habs, __habs2, fabs)
UNARY(__hneg, __hneg2, -)
#undef MATHS
#undef UNARY

MODEL __half2 operator-(__half2 a) { return __hneg2(a); }

#define ARITHMETIC(single, paired, op)                                                                       \
  MODEL __half single(__half a, __half b) { return a op b; }                                                 \
  MODEL __half2 paired(__half2 a, __half2 b) { return {single(a.x, b.x), single(a.y, b.y)}; }                \
  MODEL __half2 operator op(__half2 a, __half2 b) { return paired(a, b); }                                   \
  MODEL __half2 &operator op##=(__half2 &a, __half2 b) { return a = paired(a, b); }
ARITHMETIC(__hadd, __hadd2, +)
ARITHMETIC(__hsub, __hsub2, -)
ARITHMETIC(__hmul, __hmul2, *)
ARITHMETIC(__hdiv, __h2div, /)
#undef ARITHMETIC

// In double precision, so that only the last rounding shows.
MODEL __half __hfma(__half a, __half b, __half c) { return double(a) * double(b) + double(c); }
MODEL __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}

MODEL bool __hisnan(__half x) { return isnan(float(x)); }
MODEL bool __hisinf(__half x) { return isinf(float(x)); }
MODEL __half __hmin(__half a, __half b) { return min(a, b); }
MODEL __half __hmax(__half a, __half b) { return max(a, b); }
MODEL __half __hmin_nan(__half a, __half b) { return a != a ? a : b != b ? b : min(a, b); }
MODEL __half __hmax_nan(__half a, __half b) { return a != a ? a : b != b ? b : max(a, b); }

MODEL float __builtin_amdgcn_fdot2(model::Vector<__half, 2> a, model::Vector<__half, 2> b, float c,
                                   bool clamp) {
  float sum = float(a.x) * float(b.x) + float(a.y) * float(b.y) + c;
  return clamp ? min(max(sum, 0.f), 1.f) : sum;
}
