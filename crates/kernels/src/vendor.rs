//! Instructions of one vendor, each with a portable form unless it says otherwise. No other module names one.

use cubecl::prelude::*;

use crate::chunk::Chunk;
use crate::gpu::Isa;

/// `sum` plus the dot product of two words of four signed bytes.
#[cube]
pub fn dot4(a: u32, b: u32, sum: i32, #[comptime] isa: Isa) -> i32 {
    let (a, b) = (i32::reinterpret(a), i32::reinterpret(b));
    match isa {
        // CubeCL's own `dp4a` is emulated on HIP.
        Isa::Rdna3 | Isa::Rdna4 => cpp::sudot4(a, b, sum),
        Isa::AmdDot => cpp::sdot4(a, b, sum),
        Isa::Nvidia | Isa::Portable => dp4a(a, b, sum),
    }
}

/// 2 to the power `x`, in one instruction that flushes tiny results to zero.
#[cube]
pub fn exp2(x: f32, #[comptime] isa: Isa) -> f32 {
    match isa {
        Isa::Nvidia => {
            let power: f32;
            gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) power, in(_) x, options(pure, nomem));
            power
        }
        Isa::Rdna3 | Isa::Rdna4 | Isa::AmdDot => cpp::exp2(x),
        Isa::Portable => (x * std::f32::consts::LN_2).exp(),
    }
}

/// `(word & mask) | bits`. NVIDIA's compiler makes two instructions of it when both are constants.
#[cube]
pub fn mask_and_set(word: u32, mask: u32, bits: u32, #[comptime] isa: Isa) -> u32 {
    if comptime!(isa == Isa::Nvidia) {
        let result: u32;
        gpu_asm!("lop3.b32 {}, {}, {}, {}, 0xea;", out(_) result, in(_) word, in(_) mask, in(_) bits, options(pure, nomem));
        result
    } else {
        (word & mask) | bits
    }
}

/// Each byte of `indices`, which is under 8, replaced by that byte of `low` followed by `high`.
#[cube]
pub fn pick_bytes(low: u32, high: u32, indices: u32, #[comptime] isa: Isa) -> u32 {
    match isa {
        Isa::Nvidia => {
            // The instruction takes its indices as nibbles.
            let paired = indices | (indices >> 4u32);
            let nibbles = (paired & 0xffu32) | ((paired >> 8u32) & 0xff00u32);
            let picked: u32;
            gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) picked, in(_) low, in(_) high, in(_) nibbles, options(pure, nomem));
            picked
        }
        Isa::Rdna3 | Isa::Rdna4 | Isa::AmdDot => cpp::perm(indices, high, low),
        Isa::Portable => {
            let mut picked = 0u32;
            #[unroll]
            for byte in 0..4u32 {
                let index = (indices >> (8 * byte)) & 7u32;
                picked |= ((select(index < 4, low, high) >> (index % 4 * 8)) & 255u32) << (8 * byte);
            }
            picked
        }
    }
}

/// Starts a copy to shared memory that bypasses the registers. NVIDIA only: see `Stage`.
#[cube]
pub fn start_copy(source: &[Chunk], from: usize, shared: &mut [Chunk], to: usize) {
    barrier::copy_async(&source[from..from + 1], &mut shared[to..to + 1], 4u32);
}

/// Waits for this unit's `start_copy` calls.
#[cube]
pub fn await_copies() {
    gpu_asm!("cp.async.wait_all;");
}

/// The chunk at a raw address. There is no portable form: see `Gpu::reads_host_memory`.
#[cube]
pub fn read_address(address: u64, #[comptime] isa: Isa) -> Chunk {
    if comptime!(isa == Isa::Nvidia) {
        cpp::cuda_read(Chunk::new(0u32), address)
    } else {
        cpp::hip_read(Chunk::new(0u32), address)
    }
}

/// Compiler builtins, added to CubeCL as operations of its IR.
#[allow(dead_code, reason = "`cube_op` generates accessors that nothing needs")]
mod cpp {
    macro_rules! builtin {
        ($name:ident, $op:ident, $target:ident, $label:literal, ($first:ident: $ty:ty $(, $rest:ident: $other:ty)*), $cpp:literal) => {
            pub fn $name(_: $ty $(, $rest: $other)*) -> $ty {
                $(let _ = $rest;)*
                cubecl::unexpanded!()
            }

            pub mod $name {
                use cubecl::prelude::{NativeExpand, ReadValue, Scope};
                use cubecl_cpp::shared::{CppValue, OpToCPP};
                use cubecl_cpp::target::$target;
                use cubecl_ir::{CanMaterialize, Pure, prelude::*};

                #[cube_op(name = $label)]
                #[result_ty(same_as = $first)]
                #[op_traits(Pure, CanMaterialize)]
                pub struct $op {
                    pub $first: Value,
                    $(pub $rest: Value,)*
                }

                #[op_interface_impl]
                impl OpToCPP<$target> for $op {
                    fn to_cpp(&self, ctx: &Context) -> String {
                        let call = format!($cpp, self.$first(ctx).name(ctx) $(, self.$rest(ctx).name(ctx))*);
                        format!("{} = {call};\n", self.get_result(ctx).fmt_left(ctx))
                    }
                }

                pub fn expand(
                    scope: &Scope,
                    $first: NativeExpand<$ty>,
                    $($rest: NativeExpand<$other>,)*
                ) -> NativeExpand<$ty> {
                    let $first = $first.read_value(scope);
                    $(let $rest = $rest.read_value(scope);)*
                    scope.register_with_result(&$op::new(scope.ctx_mut(), $first $(, $rest)*)).into()
                }
            }
        };
    }

    builtin!(sudot4, Sudot4Op, Hip, "portfire.sudot4", (a: i32, b: i32, c: i32), "__builtin_amdgcn_sudot4(true, {}, true, {}, {}, false)");
    builtin!(sdot4, Sdot4Op, Hip, "portfire.sdot4", (a: i32, b: i32, c: i32), "__builtin_amdgcn_sdot4({}, {}, {}, false)");
    builtin!(perm, PermOp, Hip, "portfire.perm", (a: u32, b: u32, c: u32), "__builtin_amdgcn_perm({1}, {2}, {0})");
    builtin!(exp2, Exp2Op, Hip, "portfire.exp2", (x: f32), "__builtin_amdgcn_exp2f({})");
    builtin!(cuda_read, CudaReadOp, Cuda, "portfire.cuda_read", (like: crate::chunk::Chunk, at: u64), "*(decltype({})*){}");
    builtin!(hip_read, HipReadOp, Hip, "portfire.hip_read", (like: crate::chunk::Chunk, at: u64), "*(decltype({})*){}");
}
