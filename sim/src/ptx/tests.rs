use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Kernel, Memory, Module};

const BASE: u64 = 0x7f00_0000_0000;
const ONE: [u32; 3] = [1, 1, 1];
const WARP: [u32; 3] = [32, 1, 1];

/// A vector is memory at `BASE`.
// SAFETY: the pointer is to a checked range of the vector.
unsafe impl Memory for Vec<u8> {
    fn resolve(&mut self, address: u64, len: usize, _: bool) -> Option<*mut u8> {
        let start = address.checked_sub(BASE)? as usize;
        Some(self.get_mut(start..start + len)?.as_mut_ptr())
    }
}

fn params(values: &[u64]) -> Vec<Vec<u8>> {
    values.iter().map(|value| value.to_le_bytes().into()).collect()
}

/// Read at run time, because the simulator's package does not hold the library's kernels.
fn committed(file: &str, name: &str) -> Arc<Kernel> {
    let path = format!("{}/../kernel/{file}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    Module::parse(&text).unwrap().kernel(name).unwrap()
}

/// A module whose kernel `k` has `body` on line 5, and its one parameter in `%out`.
fn module(body: &str) -> String {
    format!(
        ".version 8.0 .target sm_70 .address_size 64 /* header */
        .visible .entry k(.param .u64 out) {{ // comment
        .reg .pred %p; .reg .b32 %r<4>; .reg .b64 %rd<4>, %out;
        ld.param.u64 %out, [out];
        {body}
        }}"
    )
}

fn run(body: &str, grid: [u32; 3], block: [u32; 3], memory: &mut dyn Memory) -> Result<(), String> {
    let kernel = Module::parse(&module(body))?.kernel("k").unwrap();
    kernel.run(grid, block, &params(&[BASE]), memory)
}

/// What each lane of one warp has in `%r0` after `body`, which finds its lane in `%r1`.
fn lane_results(body: &str) -> Result<Vec<u8>, String> {
    let body = format!(
        "mov.u32 %r1, %laneid; cvt.u64.u32 %rd0, %r1; add.s64 %out, %out, %rd0;
        {body} st.global.u8 [%out], %r0;"
    );
    let mut memory = vec![0; 32];
    run(&body, ONE, WARP, &mut memory).map(|()| memory)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected), "`{error}` lacks `{expected}`");
}

/// Copies blocks, each `[dst offset, src offset, len]`, with guard bytes between them.
fn assert_copies(ctas: u32, blocks: &[[usize; 3]]) {
    let count = blocks.len();
    let mut state = 1_u64;
    let mut noise = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 56) as u8
    };
    let (mut memory, mut copies) = (vec![0_u8; 24 * count], Vec::new());
    for (index, &[dst, src, len]) in blocks.iter().enumerate() {
        let [dst, src] = [dst, src].map(|offset| {
            let start = memory.len().next_multiple_of(32) + offset;
            memory.resize_with(start + len + 16, &mut noise);
            start
        });
        let descriptor = [BASE + dst as u64, BASE + src as u64, len as u64];
        for (column, value) in descriptor.into_iter().enumerate() {
            memory[8 * (column * count + index)..][..8].copy_from_slice(&value.to_le_bytes());
        }
        copies.push((src..src + len, dst));
    }
    let mut model = memory.clone();
    for (src, dst) in copies {
        model.copy_within(src, dst);
    }

    let count = count as u64;
    let params = params(&[BASE, BASE + 8 * count, BASE + 16 * count, count]);
    let kernel = committed("copy_blocks.ptx", "cic_copy_blocks");
    kernel.run([ctas, 1, 1], [256, 1, 1], &params, &mut memory).unwrap();
    let difference = memory.iter().zip(&model).position(|(got, wanted)| got != wanted);
    assert_eq!(difference, None, "{count} blocks on {ctas} CTAs");
}

#[test]
fn copy_kernel_matches_the_model_at_every_alignment() {
    for len in [0, 1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 255, 257, 1030, 2070, 4096, 4130] {
        assert_copies(2, &Vec::from_iter((0..256).map(|i| [i / 16, i % 16, len])));
    }
    assert_copies(1, &[[0, 0, 65536], [1, 9, 65536], [2, 6, 65536], [3, 0, 65536]]);
}

#[test]
fn copy_kernel_copies_every_block_under_any_grid() {
    for ctas in [1, 3, 32] {
        for count in [0, 1, 7, 9, 255, 256, 257, 1000, 8193] {
            let blocks = (0..count).map(|i| [i % 32, i * 7 % 29, i * 13 % 101]);
            assert_copies(ctas, &Vec::from_iter(blocks));
        }
    }
}

#[test]
fn add_one_changes_its_range_and_nothing_else() {
    let kernel = committed("add_one.ptx", "add_one");
    assert_eq!(kernel.param_sizes(), [8, 8]);
    let mut memory = Vec::from_iter((0..1000).map(|i| i as u8));
    let mut model = memory.clone();
    model[3..903].iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
    kernel.run([3, 1, 1], [50, 1, 1], &params(&[BASE + 3, 900]), &mut memory).unwrap();
    assert_eq!(memory, model);
}

#[test]
fn arithmetic_follows_width_and_sign() {
    let narrow = [
        ("add.u32 %r0, 0xffffffff, 2", 1),
        ("sub.s32 %r0, 010, 9U", -1),
        ("mad.lo.s32 %r0, -3, 5, 1", -14),
        ("mul.hi.u32 %r0, -1, 16", 15),
        ("mul.hi.s32 %r0, -1, 16", -1),
        ("div.s32 %r0, -7, 2", -3),
        ("div.u32 %r0, -7, 2", 0x7fff_fffc),
        ("rem.s32 %r0, -7, 4", -3),
        ("min.s32 %r0, -1, 1", -1),
        ("min.u32 %r0, -1, 1", 1),
        ("max.s32 %r0, -1, 1", 1),
        ("shr.s32 %r0, -8, 200", -1),
        ("shr.u32 %r0, -8, 28", 15),
        ("shl.b32 %r0, 1, 64", 0),
        ("or.b32 %r0, 5, 6; not.b32 %r0, %r0", !7),
        ("cvt.s32.s8 %r0, 0x180", -128),
        ("cvt.u8.u32 %r0, 0x180", 128),
        ("setp.lt.s32 %p, -1, 0; selp.b32 %r0, 1, 2, %p", 1),
        ("setp.lt.u32 %p, -1, 0; selp.b32 %r0, 1, 2, %p", 2),
        ("setp.le.s32 %p, 1, 1; selp.b32 %r0, 1, 2, %p", 1),
        ("setp.ge.s32 %p, -1, 1; selp.b32 %r0, 1, 2, %p", 2),
        ("setp.gt.s32 %p, 1, -1; selp.b32 %r0, 1, 2, %p", 1),
        ("setp.eq.s32 %p, -1, 4294967295; selp.b32 %r0, 1, 2, %p", 1),
        ("setp.ne.u32 %p, 1, 2; not.pred %p, %p; selp.b32 %r0, 1, 2, %p", 2),
        ("st.u8 [%out], 254; ld.s8 %r0, [%out]", -2),
    ];
    let wide = [
        ("mul.wide.s32 %rd0, -2, 0x7fffffff", -0xffff_fffe),
        ("mul.wide.u32 %rd0, -1, 2", 0x1_ffff_fffe),
        ("mul.hi.u64 %rd0, -1, -1", -2),
        ("mov.b64 {%r0, %r1}, 0x100000002; mov.b64 %rd0, {%r1, %r0}", 0x2_0000_0001),
    ];
    let narrow = narrow.map(|(code, result)| (format!("{code}; cvt.s64.s32 %rd0, %r0"), result));
    let wide = wide.map(|(code, result)| (code.to_owned(), result));
    for (code, result) in narrow.into_iter().chain(wide) {
        let mut memory = vec![0; 8];
        run(&format!("{code}; st.u64 [%out], %rd0;"), ONE, ONE, &mut memory).unwrap();
        assert_eq!(i64::from_le_bytes(memory.try_into().unwrap()), result, "{code}");
    }
}

#[test]
fn each_thread_of_a_three_dimensional_launch_runs_once() {
    let mut body = String::from("mov.u32 %r0, 0;");
    for name in ["ctaid.z", "ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x"] {
        body += &format!("mov.u32 %r1, %n{name}; mov.u32 %r2, %{name};");
        body += "mad.lo.u32 %r0, %r0, %r1, %r2;";
    }
    body += "mad.wide.u32 %out, %r0, 1, %out;
        ld.u8 %r0, [%out]; add.u32 %r0, %r0, 1; st.u8 [%out], %r0;";
    let mut memory = vec![0; 24 * 105];
    run(&body, [2, 3, 4], [3, 5, 7], &mut memory).unwrap();
    assert_eq!(memory, [1; 24 * 105]);
}

#[test]
fn shuffle_waits_for_lanes_that_took_a_later_branch() {
    let results = lane_results(
        "setp.lt.u32 %p, %r1, 16; xor.b32 %r2, %r1, 31; @!%p bra LATE;
        MEET: shfl.sync.idx.b32 %r0, %r1, %r2, 31, -1; bra END;
        LATE: add.u32 %r1, %r1, 100; bra MEET;
        END:",
    );
    assert_eq!(results.unwrap(), Vec::from_iter((116..132).rev().chain((0..16).rev())));
}

#[test]
fn shuffle_stays_within_its_segment() {
    let results = lane_results("shfl.sync.idx.b32 %r0|%p, %r1, 3, 0x181f, -1;");
    assert_eq!(results.unwrap(), Vec::from_iter((0..32).map(|lane| lane / 8 * 8 + 3)));
}

#[test]
fn shuffle_with_an_absent_lane_is_an_error() {
    let shuffle = "shfl.sync.idx.b32 %r0, %r1, 0, 31, -1;";
    let after = |code| lane_results(&format!("setp.eq.u32 %p, %r1, 0; {code} {shuffle}"));
    assert_fails(after("@%p exit;"), "lane 1 reads lane 0");
    assert_fails(after("@%p"), "never reach it");
}

#[test]
fn kernel_can_wait_for_the_timer() {
    let body = "mov.u64 %rd0, %globaltimer; add.u64 %rd0, %rd0, 3000000;
        SPIN: nanosleep.u32 1000; mov.u64 %rd1, %globaltimer;
        setp.lt.u64 %p, %rd1, %rd0; @%p bra SPIN;";
    let start = Instant::now();
    run(body, ONE, ONE, &mut Vec::new()).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(3));
}

#[test]
fn kernel_can_wait_for_a_flag() {
    struct Countdown(u8);
    // SAFETY: the pointer is to memory that this value owns.
    unsafe impl Memory for Countdown {
        fn resolve(&mut self, _: u64, len: usize, _: bool) -> Option<*mut u8> {
            self.0 -= 1;
            (len == 1).then_some(&raw mut self.0)
        }
    }
    let body = "SPIN: ld.volatile.global.u8 %r0, [%out]; setp.ne.u32 %p, %r0, 0; @%p bra SPIN;
        membar.sys;";
    let mut flag = Countdown(5);
    run(body, ONE, ONE, &mut flag).unwrap();
    assert_eq!(flag.0, 0);
}

#[test]
fn faults_name_the_line_and_the_address() {
    for (body, error) in [
        (
            "ld.u32 %r0, [%out+2];",
            "line 5: lane 0 loads 4 bytes at misaligned address 0x7f0000000002",
        ),
        ("st.v2.u64 [%out+8], {%rd0, %rd1};", "stores 16 bytes at misaligned"),
        ("st.v4.u32 [%out+16], {0, 0, 0, 0};", "stores 16 bytes at unmapped"),
        ("ld.u8 %r0, [%out+-1];", "unmapped address 0x7effffffffff"),
        ("trap;", "executed `trap`"),
    ] {
        assert_fails(run(body, ONE, ONE, &mut vec![0; 24]), error);
    }
}

#[test]
fn bad_launches_are_refused() {
    let module = Module::parse(&module("ret;")).unwrap();
    assert!(module.kernel("other").is_none());
    let kernel = module.kernel("k").unwrap();
    let launch = |grid, block, len| kernel.run(grid, block, &[vec![0; len]], &mut Vec::new());
    assert_fails(launch(ONE, ONE, 4), "parameters of [8] bytes, not [4]");
    assert_fails(launch([1, 0, 1], ONE, 8), "at least one block");
    assert_fails(launch(ONE, [1025, 1, 1], 8), "1 to 1024 threads");
}

#[test]
fn unsupported_ptx_is_refused_by_line_and_name() {
    for (body, error) in [
        ("bar.sync 0;", "line 5: `bar.sync`: the simulator does not support"),
        ("add.f32 %r0, %r0, %r0;", "`add.f32`: the simulator does not support"),
        ("add.sat.s32 %r0, %r0, 1;", "does not support"),
        ("ld.shared.u32 %r0, [%out];", "does not support"),
        (".shared .b8 tile[4];", "line 5: `.shared` is unsupported"),
        (".reg .f32 %f;", "`.f32` is unsupported"),
        ("add.u32 %r0, 1;", "operands do not fit"),
        ("ld.v2.u32 %r0, [%out];", "operands do not fit"),
        ("mov.u32 %r4, 0;", "`%r4` is not a declared register"),
        ("mov.u32 %tid.x, 0;", "`%tid.x` is not a declared register"),
        ("ld.param.u64 %rd0, [other];", "no parameter `other`"),
        ("bra AWAY;", "no label `AWAY`"),
        ("A: A: ret;", "defined twice"),
    ] {
        assert_fails(Module::parse(&module(body)), error);
    }
    assert_fails(Module::parse("\u{7f}ELF"), "expected `.version`");
}

#[test]
fn truncated_ptx_is_an_error() {
    let text = module("L: @!%p st.v2.u32 [%out+8], {%r0, -1}; /* é */ bra L;");
    let start = text.find(".entry").unwrap();
    for (end, _) in text.char_indices().filter(|&(end, _)| end > start) {
        assert!(Module::parse(&text[..end]).is_err(), "cut at {end}");
    }
}
