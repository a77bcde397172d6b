//! Mistakes that must be reported, with their place.

use crate::hip::*;

fn store() -> Kernel {
    Kernel::new(64, "float *out, int index", "if (threadIdx.x == 5) out[index] = 1;")
}

#[test]
fn an_access_outside_a_buffer_fails_that_card_for_good() {
    let messages = on_amd("gfx1100,gfx1100", || {
        let buffer = allocate(4096);
        assert_eq!(store().run(&[buffer, 1023]), 0);
        assert_eq!(store().run(&[buffer, 1024]), ILLEGAL_ADDRESS);
        assert_eq!(store().launch(&[buffer, 0]), ILLEGAL_ADDRESS);
        hip!(hipSetDevice(1));
        let buffer = allocate(4096);
        assert_eq!(store().run(&[buffer, 0]), 0);
        assert_eq!(store().run(&[buffer, -1i32 as usize]), ILLEGAL_ADDRESS);
    });
    assert_mentions(
        &messages,
        "test, block [0, 0, 0], thread [5, 0, 0], touched byte 4096 of a buffer of 4096",
    );
    assert_mentions(&messages, "touched byte -4 of a buffer");
}

#[test]
fn a_freed_buffer_and_another_card_s_are_refused() {
    let messages = on_amd("gfx1100,gfx1100", || {
        let (buffer, kernel, mut byte) = (allocate(256), store(), 0u8);
        hip!(hipSetDevice(1));
        assert_eq!(hip!(hipMemcpyDtoHAsync(&raw mut byte, buffer, 1, 0)), INVALID_VALUE);
        assert_eq!(kernel.launch(&[allocate(256), 0]), 400);
        assert_eq!(store().run(&[buffer, 0]), ILLEGAL_ADDRESS);
        hip!(hipSetDevice(0));
        assert_eq!(hip!(hipMemcpyDtoDAsync(allocate(512), buffer, 257, 0)), INVALID_VALUE);
        hip!(hipFree(buffer));
        assert_eq!(kernel.run(&[buffer, 0]), ILLEGAL_ADDRESS);
    });
    assert_mentions(&messages, "argument 0 of kernel test on card 1 uses a buffer of card 0");
    assert_mentions(&messages, "a copy of 257 bytes does not fit at byte 0 of a buffer of 256 bytes");
    assert_mentions(&messages, "in no live buffer");
}

#[test]
fn shared_memory_ends_where_the_launch_says() {
    let messages = on_amd("gfx1100", || {
        let kernel = Kernel::new(1, "int index", "extern __shared__ int tile[]; tile[index] = 1;");
        assert_eq!(Kernel { shared: 65537, ..kernel }.launch(&[0]), 9);
        assert_eq!(Kernel { shared: 65536, ..kernel }.run(&[16383]), 0);
        assert_eq!(Kernel { shared: 1024, ..kernel }.run(&[256]), ILLEGAL_ADDRESS);
    });
    assert_mentions(&messages, "touched byte 1024 of 1024 bytes of shared memory");
}

#[test]
fn a_division_by_zero_is_an_error_and_not_a_crash() {
    let messages = on_amd("gfx1100", || {
        let kernel = Kernel::new(1, "int *out, int divisor", "*out = 7 / divisor;");
        assert_eq!(kernel.run(&[allocate(4), 0]), LAUNCH_FAILURE);
    });
    assert_mentions(&messages, "divided by zero");
}

#[test]
fn impossible_launches_are_refused() {
    on_amd("gfx1100", || {
        let arguments = [allocate(4), 0];
        assert_eq!(Kernel { threads: 1025, ..store() }.launch(&arguments), 9);
        assert_eq!(Kernel { blocks: 0, ..store() }.launch(&arguments), 9);
    });
}
