// The maths library and integer intrinsics. The host's functions are at least as exact as a card's.

#define UNARY(name)                                                                                          \
  MODEL float name(float x) { return __builtin_##name##f(x); }                                               \
  MODEL float name##f(float x) { return __builtin_##name##f(x); }                                            \
  MODEL double name(double x) { return __builtin_##name(x); }
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint) UNARY(round)
#undef UNARY

#define BINARY(name)                                                                                         \
  MODEL float name(float x, float y) { return __builtin_##name##f(x, y); }                                   \
  MODEL float name##f(float x, float y) { return __builtin_##name##f(x, y); }                                \
  MODEL double name(double x, double y) { return __builtin_##name(x, y); }
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign)
#undef BINARY

template <class T, class Exponent> MODEL T pow(T x, Exponent y) { return pow(double(x), double(y)); }

MODEL float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
MODEL float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
MODEL double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
MODEL float rsqrt(float x) { return 1 / sqrt(x); }
MODEL float rsqrtf(float x) { return 1 / sqrt(x); }
MODEL double rsqrt(double x) { return 1 / sqrt(x); }
MODEL float rhypotf(float x, float y) { return 1 / hypot(x, y); }
MODEL double rhypot(double x, double y) { return 1 / hypot(x, y); }
MODEL float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }

MODEL float __expf(float x) { return exp(x); }
MODEL float __logf(float x) { return log(x); }
MODEL float __log2f(float x) { return log2(x); }
MODEL float __sinf(float x) { return sin(x); }
MODEL float __cosf(float x) { return cos(x); }
MODEL float __fdividef(float x, float y) { return x / y; }
MODEL float __frcp_rn(float x) { return 1 / x; }
MODEL float __builtin_amdgcn_exp2f(float x) { return exp2(x); }
MODEL float __builtin_amdgcn_rcpf(float x) { return 1 / x; }
MODEL float __builtin_amdgcn_rsqf(float x) { return rsqrt(x); }

template <class T> MODEL bool isnan(T x) { return __builtin_isnan(x); }
template <class T> MODEL bool isinf(T x) { return __builtin_isinf(x); }
template <class T> MODEL bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> MODEL bool signbit(T x) { return __builtin_signbit(x); }

// Of a number and a NaN, these give the number.
template <class T, class U> MODEL auto min(T x, U y) { return x < y || y != y ? x : y; }
template <class T, class U> MODEL auto max(T x, U y) { return x > y || y != y ? x : y; }

template <class T> MODEL T abs(T x) { return x < 0 ? -x : x; }
MODEL float abs(float x) { return fabs(x); }
MODEL double abs(double x) { return fabs(x); }

MODEL int __float_as_int(float x) { return model::bits<int>(x); }
MODEL unsigned __float_as_uint(float x) { return model::bits<unsigned>(x); }
MODEL float __int_as_float(int x) { return model::bits<float>(x); }
MODEL float __uint_as_float(unsigned x) { return model::bits<float>(x); }
MODEL int __float2int_rn(float x) { return rint(x); }

MODEL unsigned __popc(unsigned x) { return __builtin_popcount(x); }
MODEL unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
MODEL unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
MODEL unsigned long long __brevll(unsigned long long x) { return __builtin_bitreverse64(x); }
MODEL int __clz(int x) { return x ? __builtin_clz(x) : 32; }
MODEL int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
MODEL int __ffs(int x) { return __builtin_ffs(x); }
MODEL int __ffsll(long long x) { return __builtin_ffsll(x); }
MODEL int __mulhi(int x, int y) { return (long long)x * y >> 32; }
MODEL unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
MODEL long long __mul64hi(long long x, long long y) { return (__int128)x * y >> 64; }
MODEL unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (unsigned __int128)x * y >> 64;
}

// v_perm_b32: each byte of `selectors` picks a byte of `high:low`, a byte's sign, 0x00 or 0xff.
MODEL unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
#pragma unroll
  for (int shift = 0; shift < 32; shift += 8) {
    unsigned selector = selectors >> shift & 0xff;
    unsigned byte = selector < 8    ? bytes >> 8 * selector
                    : selector < 12 ? -(bytes >> (16 * (selector - 8) + 15) & 1)
                                    : -(selector > 12);
    result |= (byte & 0xff) << shift;
  }
  return result;
}
