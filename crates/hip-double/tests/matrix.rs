//! WMMA in each generation's layout, and the packed dot products.

use crate::hip::*;

const RDNA3_ROW: &str = "2 * e + half";
const RDNA4_ROW: &str = "8 * half + e";

fn matrix(seed: i32) -> Vec<i32> {
    (0..256).map(|index| (index * index * seed + index / 16) % 23 - 11).collect()
}

/// `A B + 1`, which is exact in every type used here.
fn expected() -> Vec<i32> {
    let (a, b) = (matrix(3), matrix(5));
    (0..256).map(|at| 1 + (0..16).map(|k| a[at / 16 * 16 + k] * b[k * 16 + at % 16]).sum::<i32>()).collect()
}

/// `k` is the index along the sum of a lane's input `i`, and `row` that of its result `e`.
fn tile(target: &str, integers: bool, k: &str, row: &str) -> Kernel {
    let (held, suffix) = if target.starts_with("gfx12") { (8, "_gfx12") } else { (16, "") };
    let (input, sum, call) = match integers {
        true => (
            "signed char",
            "int",
            format!("i32_16x16x16_iu8_w32{suffix}(true, (Packed)x, true, (Packed)y, c, false)"),
        ),
        false => ("_Float16", "float", format!("f32_16x16x16_f16_w32{suffix}(x, y, c)")),
    };
    let body = format!(
        "typedef {input} Input __attribute__((ext_vector_type({held})));
         typedef int Packed __attribute__((ext_vector_type({held} / 4)));
         typedef {sum} Sums __attribute__((ext_vector_type(8)));
         int lane = threadIdx.x % 16, half = threadIdx.x / 16;
         Input x, y;
         for (int i = 0; i < {held}; i++) x[i] = a[lane * 16 + ({k})], y[i] = b[({k}) * 16 + lane];
         Sums c = 1;
         c = __builtin_amdgcn_wmma_{call};
         for (int e = 0; e < 8; e++) out[({row}) * 16 + lane] = c[e];"
    );
    Kernel::new(32, "int *out, const int *a, const int *b", &body)
}

#[test]
fn only_a_generation_s_own_layout_gives_the_product() {
    on_each("gfx1103,gfx1201", |target| {
        let (k, right, wrong) = if target == "gfx1201" {
            ("8 * half + i", RDNA4_ROW, RDNA3_ROW)
        } else {
            ("i", RDNA3_ROW, RDNA4_ROW)
        };
        let inputs = [upload(&matrix(3)), upload(&matrix(5))];
        for integers in [false, true] {
            assert_eq!(tile(target, integers, k, right).output::<i32>(256, &inputs), expected());
        }
        assert_ne!(tile(target, false, k, wrong).output::<i32>(256, &inputs), expected());
    });
}

#[test]
fn wmma_needs_a_whole_wave_and_on_rdna3_equal_halves() {
    let messages = on_each("gfx1100,gfx1201", |target| {
        let kernel = match target {
            "gfx1100" => tile(target, false, "(8 * half + i) % 16", RDNA3_ROW),
            _ => Kernel { threads: 31, ..tile(target, false, "8 * half + i", RDNA4_ROW) },
        };
        assert_eq!(kernel.run(&[allocate(1024), upload(&matrix(3)), upload(&matrix(5))]), LAUNCH_FAILURE);
    });
    assert_mentions(&messages, "the same inputs in both half-waves");
    assert_mentions(&messages, "all 32 lanes");
}

#[test]
fn dot_products_honour_signs_and_saturation() {
    on_each("gfx1201,gfx1030", |target| {
        let (a, b) = (i32::from_le_bytes([0xff, 2, 0x80, 4]), i32::from_le_bytes([5, 0xfa, 7, 8]));
        let (calls, expected) = match target {
            "gfx1201" => (
                ["sudot4(true, a, true, b, 1, false)", "sudot4(false, a, true, b, 1, false)"],
                [-5 - 12 - 896 + 32 + 1, 1275 - 12 + 896 + 32 + 1],
            ),
            _ => (
                ["sdot4(a, b, -2147483647, true)", "udot4(a, b, 1, false)"],
                [i32::MIN, 1275 + 500 + 896 + 32 + 1],
            ),
        };
        let body = calls.map(|call| format!("*out++ = __builtin_amdgcn_{call};")).concat();
        let kernel = Kernel::new(1, "int *out, int a, int b", &body);
        assert_eq!(kernel.output::<i32>(2, &[a as usize, b as usize]), expected);
    });
}
