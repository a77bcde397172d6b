//! Listing cards, and their memory.

use std::ffi::CStr;

use crate::hip::*;

fn memory() -> (usize, usize) {
    let (mut free, mut total) = (0usize, 0usize);
    assert_eq!(hip!(hipMemGetInfo(&raw mut free, &raw mut total)), 0);
    (free, total)
}

#[test]
fn cards_are_listed_in_order_even_with_an_unknown_target() {
    on_amd("gfx1103,gfx1201:2GiB,gfx942:64MiB,gfx1399", || {
        let mut count = 0;
        assert_eq!((hip!(hipInit(0)), hip!(hipGetDeviceCount(&raw mut count))), (0, 0));
        assert_eq!(count, 4);
        let expected = [
            ("gfx1103", 4 << 30, 32, 1),
            ("gfx1201", 2 << 30, 32, 0),
            ("gfx942", 64 << 20, 64, 0),
            ("gfx1399", 4 << 30, 32, 0),
        ];
        for (index, (target, bytes, wave, integrated)) in expected.into_iter().enumerate() {
            // The size and offsets are those of `hipDeviceProp_tR0600` in ROCm 6.3's header.
            let mut words = [0u64; 1472 / 8];
            assert_eq!(hip!(hipGetDevicePropertiesR0600(words.as_mut_ptr(), index)), 0);
            let properties = words.map(u64::to_le_bytes).concat();
            let name = CStr::from_bytes_until_nul(&properties[1160..]).unwrap().to_str().unwrap();
            assert_eq!(name.split(':').next(), Some(target));
            assert_eq!((words[288 / 8], words[296 / 8]), (bytes, 65536));
            assert_eq!((properties[308], properties[396]), (wave, integrated));
            let mut total = 0u64;
            assert_eq!(hip!(hipDeviceTotalMem(&raw mut total, index)), 0);
            assert_eq!(total, bytes);
        }
        assert_eq!((hip!(hipSetDevice(4)), hip!(hipSetDevice(-1i32))), (101, 101));
    });
}

#[test]
fn an_old_runtime_with_no_card_can_be_simulated() {
    on_amd_with("none", &[("HIP_DOUBLE_VERSION", "50731921")], || {
        let [mut count, mut runtime, mut driver, mut major, mut minor] = [-1; 5];
        assert_eq!(hip!(hipGetDeviceCount(&raw mut count)), 100);
        hip!(hipRuntimeGetVersion(&raw mut runtime));
        hip!(hipDriverGetVersion(&raw mut driver));
        hip!(hiprtcVersion(&raw mut major, &raw mut minor));
        assert_eq!([count, runtime, driver, major, minor], [0, 50731921, 50731921, 5, 7]);
    });
}

#[test]
fn each_card_has_its_own_memory() {
    on_amd("gfx1100:64MiB,gfx1100:32MiB", || {
        let (first, mut second) = (allocate(48 << 20), 0usize);
        assert_eq!(memory(), (16 << 20, 64 << 20));
        assert_eq!(hip!(hipMalloc(&raw mut second, 17 << 20)), OUT_OF_MEMORY);
        hip!(hipSetDevice(1));
        assert_eq!(memory(), (32 << 20, 32 << 20));
        hip!(hipSetDevice(0));
        assert_eq!((hip!(hipFree(first)), hip!(hipFree(first))), (0, INVALID_VALUE));
        assert_eq!(memory(), (64 << 20, 64 << 20));
    });
}

#[test]
fn an_allocation_can_fail_on_a_card_that_reports_room() {
    on_amd_with("gfx1100", &[("HIP_DOUBLE_ALLOCATION_LIMIT", "1MiB")], || {
        let mut address = allocate(1 << 20);
        assert!(memory().0 > 1 << 30);
        assert_eq!(hip!(hipMalloc(&raw mut address, 1)), OUT_OF_MEMORY);
    });
}

#[test]
fn fresh_memory_of_every_kind_is_nan() {
    on_amd("gfx1100", || {
        let large = allocate(1 << 30);
        for offset in [0, 123 << 20, (1 << 30) - 4] {
            assert!(download::<f32>(large + offset, 1)[0].is_nan());
        }
        let kernel = Kernel::new(
            1,
            "float *out",
            "extern __shared__ __align__(16) float dynamic[];
             __shared__ float fixed[4];
             float local[4];
             out += 3 * blockIdx.x;
             out[0] = dynamic[1], out[1] = fixed[1], out[2] = local[1];
             dynamic[1] = fixed[1] = 0;",
        );
        let values = Kernel { blocks: 2, shared: 16, ..kernel }.output::<f32>(6, &[]);
        assert!(values.iter().all(|value| value.is_nan()), "{values:?}");
    });
}

#[test]
fn pitched_copies_skip_the_padding() {
    on_amd("gfx1100", || {
        let (device, rows) = (upload(&[0u8; 8]), [1u8, 2, 3, 4]);
        assert_eq!(hip!(hipMemcpy2DAsync(device, 4, rows.as_ptr(), 2, 2, 2, 1, 0)), 0);
        assert_eq!(download::<u8>(device, 8), [1, 2, 0, 0, 3, 4, 0, 0]);
    });
}

#[test]
fn the_real_compiler_judges_each_card_s_code() {
    let messages = on_amd("gfx1201,gfx1100", || {
        let source = "#ifndef __gfx1201__\n#error not for this card\n#endif\n__global__ void test() {}";
        let (code, mut module) = (compile(source).unwrap(), 0usize);
        hip!(hipSetDevice(1));
        assert_mentions(&compile(source).unwrap_err(), "not for this card");
        assert_eq!(hip!(hipModuleLoadData(&raw mut module, code.as_ptr())), 209);
    });
    assert_mentions(&messages, "code for gfx1201 is loaded on a gfx1100");
}
