//! AVX2 with FMA and F16C: Haswell, Zen and later.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernel, LANES, Simd};

/// Proof that the processor has the instructions.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(avx2: Avx2, kernel: impl Kernel) {
            kernel.run(avx2);
        }
        // SAFETY: an `Avx2` comes only from `detect`.
        unsafe { enabled(self, kernel) }
    }
}

macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the instructions exist, and none of them reads or writes memory.
            unsafe { $body }
        }
    )*};
}

impl Simd for Avx2 {
    type Floats = __m256;
    type Bits = __m256i;

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);

        fn widen_f16(values: [u16; LANES]) -> __m256 = _mm256_cvtph_ps(cast(values));
        fn widen_bf16(values: [u16; LANES]) -> __m256 =
            cast(_mm256_slli_epi32(_mm256_cvtepu16_epi32(cast(values)), 16));
        fn widen_i8(values: [i8; LANES]) -> __m256 =
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast(values))));
        fn ints_to_floats(ints: __m256i) -> __m256 = _mm256_cvtepi32_ps(ints);
        fn low_bytes(ints: [__m256i; 4]) -> [i8; 4 * LANES] = {
            let ([a, b, c, d], byte) = (ints, _mm256_set1_epi32(0xff));
            let first = _mm256_packus_epi32(_mm256_and_si256(a, byte), _mm256_and_si256(b, byte));
            let second = _mm256_packus_epi32(_mm256_and_si256(c, byte), _mm256_and_si256(d, byte));
            // Packing works within each half of a vector.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            cast(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order))
        };

        fn splat_int(value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn shift_ints(ints: __m256i, left: i32) -> __m256i = match left {
            0.. => _mm256_sll_epi32(ints, _mm_cvtsi32_si128(left)),
            _ => _mm256_srl_epi32(ints, _mm_cvtsi32_si128(-left)),
        };
        fn add_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn add_shorts(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        fn look_up(table: [u8; 16], bytes: __m256i) -> __m256i = _mm256_shuffle_epi8(cast([table; 2]), bytes);
        fn dot_bytes(unsigned: __m256i, signed: __m256i) -> __m256i = _mm256_maddubs_epi16(unsigned, signed);
        fn sum_shorts(shorts: __m256i, factor: i16) -> __m256i =
            _mm256_madd_epi16(shorts, _mm256_set1_epi16(factor));

        fn prefetch(address: *const u8) -> () = _mm_prefetch(address.cast(), _MM_HINT_T0);
    }
}
