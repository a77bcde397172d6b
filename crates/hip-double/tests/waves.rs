//! Barriers, shuffles and votes, in waves of 32 and 64.

use crate::hip::*;

const CARDS: &str = "gfx1100,gfx942";

fn wave_size(target: &str) -> i64 {
    if target == "gfx942" { 64 } else { 32 }
}

/// Checks what `body` leaves in `result` in each of 128 threads, given the thread's number and lane.
fn check(target: &str, body: &str, expected: impl Fn(i64, i64) -> i64) {
    let body = format!("int t = threadIdx.x; long long &result = out[t]; result = -1;\n{body}");
    let results = Kernel::new(128, "long long *out", &body).output::<i64>(128, &[]);
    let expected: Vec<_> = (0..128).map(|thread| expected(thread, thread % wave_size(target))).collect();
    assert_eq!(results, expected, "{target}: {body}");
}

#[test]
fn shuffles_stay_within_a_wave_or_its_part() {
    on_each(CARDS, |target| {
        let wave = wave_size(target);
        check(target, "result = __shfl(t, 35);", |t, lane| t - lane + 35 % wave);
        check(target, "result = __shfl(t, 3, 8);", |t, _| t / 8 * 8 + 3);
        check(target, "result = __shfl_xor(t, 32);", |t, _| if wave == 64 { t ^ 32 } else { t });
        check(target, "result = __shfl_up(t, 3);", |t, lane| if lane < 3 { t } else { t - 3 });
        check(
            target,
            "result = __shfl_down(double(t), 3);",
            |t, lane| if lane + 3 < wave { t + 3 } else { t },
        );
    });
}

#[test]
fn votes_count_only_the_lanes_that_take_part() {
    on_each(CARDS, |target| {
        let odd_lanes = (0xaaaa_aaaa_aaaa_aaaa_u64 >> (64 - wave_size(target))) as i64;
        check(target, "result = __ballot(t % 2);", |_, _| odd_lanes);
        check(target, "if (t % 2) result = __ballot(1);", |t, _| if t % 2 == 1 { odd_lanes } else { -1 });
        check(target, "result = 2 * __any(t == 70) + __all(t < 80);", |t, lane| {
            let wave = t - lane..t - lane + wave_size(target);
            2 * i64::from(wave.contains(&70)) + i64::from(wave.end <= 80)
        });
    });
}

#[test]
fn lanes_meet_again_after_branches_and_loops() {
    on_each(CARDS, |target| {
        let body = "int x = t;
                    for (int i = 0; i < t / 2 % 4; i++) x = __shfl_xor(x, 1);
                    if (t % 16 < 8) x += 1000 * __any(1);
                    result = __shfl_xor(x, 10);";
        check(target, body, |t, _| {
            let other = t ^ 10;
            (other ^ (other / 2 % 2)) + 1000 * i64::from(other % 16 < 8)
        });
    });
}

#[test]
fn threads_that_return_early_hold_up_nothing() {
    on_each(CARDS, |target| {
        let body = "__shared__ int tile[128];
                    if (t >= 41) return;
                    tile[t] = t;
                    __syncthreads();
                    result = tile[40 - t] + __shfl_xor(100, 1);";
        check(target, body, |t, _| match t {
            ..40 => 140 - t,
            40 => 0,
            _ => -1,
        });
    });
}

#[test]
fn a_missing_barrier_gives_a_wrong_answer_whichever_thread_writes() {
    on_amd("gfx1201", || {
        let wave_barrier =
            r#"__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();"#;
        let is_right = |threads: u32, writer: usize, barrier: &str| {
            let body = format!(
                "extern __shared__ float value[];
                 if (threadIdx.x == writer) value[0] = 7;
                 {barrier}
                 out[blockIdx.x * blockDim.x + threadIdx.x] = value[0];"
            );
            let kernel =
                Kernel { blocks: 2, shared: 4, ..Kernel::new(threads, "float *out, int writer", &body) };
            kernel.output::<f32>(2 * threads as usize, &[writer]).iter().all(|&value| value == 7.0)
        };
        for writer in [0, 63] {
            assert!(is_right(64, writer, "__syncthreads();"));
            assert!(!is_right(64, writer, ""));
            assert!(!is_right(64, writer, wave_barrier));
        }
        for writer in [0, 31] {
            assert!(is_right(32, writer, wave_barrier));
            assert!(!is_right(32, writer, ""));
        }
    });
}

#[test]
fn every_thread_of_a_grid_runs_once() {
    on_amd("gfx1100", || {
        let body = "int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
                    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
                    atomicAdd(&out[block * 105 + thread], 1 + __lane_id());";
        let (function, out) = (Kernel::new(105, "int *out", body).function, upload(&[0; 24 * 105]));
        let arguments = [&raw const out];
        assert_eq!(hip!(hipModuleLaunchKernel(function, 2, 3, 4, 3, 5, 7, 0, 0, arguments.as_ptr(), 0)), 0);
        let expected: Vec<_> = (0..24 * 105).map(|index| 1 + index % 105 % 32).collect();
        assert_eq!(download::<i32>(out, 24 * 105), expected);
    });
}
