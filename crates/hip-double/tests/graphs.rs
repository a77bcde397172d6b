//! Capture and replay.

use crate::hip::*;

fn begin_capture() -> usize {
    let mut stream = 0usize;
    assert_eq!(hip!(hipStreamCreateWithFlags(&raw mut stream, 1)), 0);
    assert_eq!(hip!(hipStreamBeginCapture(stream, 0)), 0);
    stream
}

#[test]
fn a_replay_keeps_arguments_and_reads_memory_afresh() {
    on_amd("gfx1201", || {
        let kernel = Kernel::new(1, "int *sum, int *term, int scale", "*sum += *term * scale;");
        let (sum, term, host_term) = (upload(&[0]), allocate(4), std::cell::Cell::new(1));
        let stream = begin_capture();
        hip!(hipMemcpyHtoDAsync(term, host_term.as_ptr(), 4, stream));
        assert_eq!(Kernel { stream, ..kernel }.launch(&[sum, term, 10]), 0);
        let (mut graph, mut executable, mut count) = (0usize, 0usize, 0usize);
        assert_eq!(hip!(hipStreamEndCapture(stream, &raw mut graph)), 0);
        assert_eq!(download::<i32>(sum, 1), [0]);

        let (mut nodes, mut kinds) = ([0usize; 2], [9u32; 2]);
        hip!(hipGraphGetNodes(graph, 0, &raw mut count));
        assert_eq!(count, 2);
        hip!(hipGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count));
        hip!(hipGraphNodeGetType(nodes[0], &raw mut kinds[0]));
        hip!(hipGraphNodeGetType(nodes[1], &raw mut kinds[1]));
        assert_eq!(kinds, [1, 0]);

        assert_eq!(hip!(hipGraphInstantiate(&raw mut executable, graph, 0, 0, 0)), 0);
        assert_eq!(hip!(hipGraphDestroy(graph)), 0);
        for value in [2, 5] {
            host_term.set(value);
            assert_eq!(hip!(hipGraphLaunch(executable, stream)), 0);
        }
        assert_eq!(download::<i32>(sum, 1), [70]);

        hip!(hipFree(sum));
        hip!(hipGraphLaunch(executable, stream));
        assert_eq!(hip!(hipStreamSynchronize(stream)), ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_broken_graph_silently_skips_every_third_launch() {
    let messages = on_amd_with("gfx1201", &[("HIP_DOUBLE_BROKEN_GRAPHS", "1")], || {
        let (kernel, counts) = (Kernel::new(1, "int *counts, int at", "counts[at]++;"), upload(&[0; 7]));
        let (stream, mut graph, mut executable) = (begin_capture(), 0usize, 0usize);
        let launch_all = || {
            for at in 0..7 {
                assert_eq!(Kernel { stream, ..kernel }.launch(&[counts, at]), 0);
            }
        };
        launch_all();
        assert_eq!(hip!(hipStreamEndCapture(stream, &raw mut graph)), 0);
        assert_eq!(hip!(hipGraphInstantiate(&raw mut executable, graph, 0, 0, 0)), 0);
        for _ in 0..2 {
            assert_eq!(hip!(hipGraphLaunch(executable, stream)), 0);
        }
        assert_eq!(download::<i32>(counts, 7), [2, 2, 0, 2, 2, 0, 2]);

        // Outside a graph, every launch runs.
        launch_all();
        assert_eq!(hip!(hipStreamSynchronize(stream)), 0);
        assert_eq!(download::<i32>(counts, 7), [3, 3, 1, 3, 3, 1, 3]);
    });
    assert!(!messages.contains("hip-double:"), "{messages}");
}

#[test]
fn waiting_or_allocating_spoils_a_capture() {
    on_amd("gfx1201", || {
        let (mut graph, mut address) = (0usize, 0usize);
        let stream = begin_capture();
        assert_eq!(hip!(hipStreamSynchronize(stream)), 900);
        assert_eq!(hip!(hipStreamEndCapture(stream, &raw mut graph)), 901);
        let (stream, mut event) = (begin_capture(), 0usize);
        hip!(hipEventCreateWithFlags(&raw mut event, 0));
        hip!(hipEventRecord(event, stream));
        assert_eq!(hip!(hipEventSynchronize(event)), 907);
        assert_eq!(hip!(hipStreamEndCapture(stream, &raw mut graph)), 901);
        let stream = begin_capture();
        assert_eq!(hip!(hipMalloc(&raw mut address, 4)), 900);
        assert_eq!(hip!(hipStreamEndCapture(stream, &raw mut graph)), 901);
        assert_eq!(hip!(hipMalloc(&raw mut address, 4)), 0);
    });
}
