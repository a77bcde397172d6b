//! Every library function that CubeCL's HIP dialect can call, against Rust's in double precision.

use crate::hip::*;

/// Evaluates each expression in one kernel, with `x` and `y` of the given type, at 0.75 and -2.5.
fn check(kind: &str, tolerance: f64, cases: &[(&str, f64)]) {
    let stores: String =
        cases.iter().map(|(expression, _)| format!("*out++ = double({expression});\n")).collect();
    let body = format!("typedef {kind} T; T const x = T(in[0]), y = T(in[1]), nan = T(in[2]);\n{stores}");
    let kernel = Kernel::new(1, "double *out, const float *in", &body);
    let results = kernel.output::<f64>(cases.len(), &[upload(&[X as f32, Y as f32, f32::NAN])]);
    for (&(expression, expected), result) in cases.iter().zip(results) {
        assert!(
            (result - expected).abs() <= tolerance * expected.abs(),
            "{kind} {expression}: {result}, not {expected}"
        );
    }
}

const X: f64 = 0.75;
const Y: f64 = -2.5;

#[test]
fn single_and_double_precision() {
    let cases = [
        ("exp(y)", Y.exp()),
        ("exp2(y)", Y.exp2()),
        ("expm1(y)", Y.exp_m1()),
        ("log(x)", X.ln()),
        ("log2(x)", X.log2()),
        ("sqrt(x)", X.sqrt()),
        ("rsqrt(x)", X.sqrt().recip()),
        ("sin(y)", Y.sin()),
        ("cos(y)", Y.cos()),
        ("tan(y)", Y.tan()),
        ("asin(x)", X.asin()),
        ("acos(x)", X.acos()),
        ("atan(y)", Y.atan()),
        ("atan2(x, y)", X.atan2(Y)),
        ("sinh(y)", Y.sinh()),
        ("cosh(y)", Y.cosh()),
        ("tanh(y)", Y.tanh()),
        ("asinh(y)", Y.asinh()),
        ("acosh(-y)", (-Y).acosh()),
        ("atanh(x)", X.atanh()),
        ("erf(x)", 0.711_155_633_653_515_1),
        ("pow(x, y)", X.powf(Y)),
        ("pow(y, 3)", Y.powi(3)),
        ("hypot(x, y)", X.hypot(Y)),
        ("sizeof(T) == 4 ? rhypotf(x, y) : rhypot(double(x), double(y))", X.hypot(Y).recip()),
        ("fmod(y, x)", Y % X),
        ("fma(x, y, x)", X * Y + X),
        ("fabs(y)", 2.5),
        ("floor(y)", -3.0),
        ("ceil(y)", -2.0),
        ("trunc(y)", -2.0),
        ("rint(y)", -2.0),
        ("round(y)", -3.0),
        ("min(x, y) + min(nan, x) + min(x, nan)", Y + 2.0 * X),
        ("max(x, y) + max(nan, y) + max(y, nan)", X + 2.0 * Y),
        ("isnan(nan) + 2 * isnan(x) + 4 * isinf(y / T(0)) + 8 * isinf(nan)", 5.0),
        ("int(x * T(1e20))", i32::MAX.into()),
    ];
    on_amd("gfx1100", || {
        check("float", 3e-7, &cases);
        check("double", 1e-15, &cases);
    });
}

#[test]
fn half_precision() {
    on_amd("gfx1100", || {
        let rounded = [
            ("hexp(y)", Y.exp()),
            ("hlog(x)", X.ln()),
            ("hsin(y)", Y.sin()),
            ("hcos(y)", Y.cos()),
            ("hsqrt(x)", X.sqrt()),
            ("hrsqrt(x)", X.sqrt().recip()),
            ("x / y", X / Y),
        ];
        check("__half", 5e-4, &rounded);
        let exact = [
            ("hfloor(y) + hceil(y) + htrunc(y) + hrint(y)", -9.0),
            ("__habs(y)", 2.5),
            ("__hfma(x, y, x)", X * Y + X),
            ("__hmin(x, y) - __hmax(nan, x)", Y - X),
            ("__hisnan(__hmax_nan(x, nan)) + __hisnan(__hmin_nan(nan, x))", 2.0),
            ("__hisinf(T(float(x) * 1e5f))", 1.0),
            ("T(T(2048) + x)", 2048.0),
            ("T(double(x) + 2048.25)", 2048.0),
            ("reinterpret_cast<const unsigned short &>(y)", 0xc100.into()),
            ("__shfl(y, 0)", Y),
            ("__high2float(__hfma2(__halves2half2(x, y), __half2half2(y), __floats2half2_rn(1, 2)))", 8.25),
            ("__low2float(__halves2half2(x, y) * __half2half2(y))", X * Y),
        ];
        check("__half", 0.0, &exact);
    });
}

#[test]
fn integers_and_atomics() {
    on_amd("gfx1100", || {
        let cases = [
            ("abs(y)", 2.0),
            ("__popc(y) + __popcll((long long)y)", 94.0),
            ("__clz(x) + __clzll(-y)", 94.0),
            ("__ffs(x) + __ffs(y) + __ffsll((long long)y)", 4.0),
            ("__brev(-y)", (1u32 << 30).into()),
            ("__brevll(-y) >> 60", 4.0),
            ("__mulhi(y, 3) + __mul64hi(y, 3)", -2.0),
            ("__umulhi(y, 3) + __umul64hi(y, 3)", 4.0),
            ("min(unsigned(y), 3u) + max(y, x)", 3.0),
            ("__builtin_amdgcn_perm(0x44332211, 0x8000bbaa, 0x090c0501)", 0xff00_22bb_u32.into()),
        ];
        check("int", 0.0, &cases);
        let body = "int t = threadIdx.x;
                    atomicAdd(out, t), atomicMin(out + 1, -t), atomicMax(out + 2, t), atomicAnd(out + 3, ~t);
                    atomicOr(out + 4, t), atomicXor(out + 5, t + 1), atomicExch(out + 6, 7);
                    atomicCAS(out + 7, 0, 3), atomicCAS(out + 7, 0, 4);";
        let out = upload(&[0, 0, 0, -1, 0, 0, 0, 0]);
        assert_eq!(Kernel::new(64, "int *out", body).run(&[out]), 0);
        assert_eq!(download::<i32>(out, 8), [2016, -63, 63, !63, 63, 64, 7, 3]);
    });
}
