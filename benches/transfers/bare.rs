//! The same copies by the driver's own calls, with no check, lookup or merging.

use std::ffi::c_void;
use std::mem::transmute;

use cuda_ipc_cache::{Block, driver_info};
use testkit::symbol;

/// As in the library, since a very large batch can crash a driver.
const BATCH: usize = 4096;
/// `CUmemcpyAttributes` for sources that are read in stream order.
const STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];

type Column = *const u64;
type Attributes = *const [u32; 6];
type Single = unsafe extern "C" fn(u64, u64, u64, usize) -> i32;
type Batch =
    unsafe extern "C" fn(Column, Column, Column, usize, Attributes, &usize, usize, usize) -> i32;
type OldBatch = unsafe extern "C" fn(
    Column,
    Column,
    Column,
    usize,
    Attributes,
    &usize,
    usize,
    &mut usize,
    usize,
) -> i32;

/// Reads on one stream. Its context must be current.
pub struct Bare {
    dsts: Vec<u64>,
    srcs: Vec<u64>,
    lens: Vec<u64>,
    stream: usize,
    single: Single,
    synchronize: unsafe extern "C" fn(usize) -> i32,
    batch: Option<Signature>,
}

#[derive(Clone, Copy)]
enum Signature {
    New(Batch),
    Old(OldBatch),
}

impl Bare {
    /// # Safety
    /// The blocks lie within local memory and the mapping at `remote`, which outlive this value.
    pub unsafe fn new(blocks: &[Block], remote: u64, stream: usize) -> Self {
        let column = |of: &dyn Fn(&Block) -> u64| blocks.iter().map(of).collect();
        // SAFETY: these are the signatures in `cuda.h`.
        unsafe {
            let batch = match driver_info().unwrap().version {
                13_000.. => Some(Signature::New(transmute::<*const c_void, Batch>(symbol(
                    "cuMemcpyBatchAsync_v2",
                )))),
                12_080.. => Some(Signature::Old(transmute::<*const c_void, OldBatch>(symbol(
                    "cuMemcpyBatchAsync",
                )))),
                _ => None,
            };
            Self {
                dsts: column(&|block| block.local_ptr),
                srcs: column(&|block| remote + block.remote_offset),
                lens: column(&|block| block.len),
                stream,
                single: std::mem::transmute_copy(&symbol("cuMemcpyAsync")),
                synchronize: std::mem::transmute_copy(&symbol("cuStreamSynchronize")),
                batch,
            }
        }
    }

    pub fn copy_in_a_loop(&self) {
        for ((&dst, &src), &len) in self.dsts.iter().zip(&self.srcs).zip(&self.lens) {
            // SAFETY: `new` has its caller's promise.
            assert_eq!(unsafe { (self.single)(dst, src, len, self.stream) }, 0);
        }
        self.finish();
    }

    /// `None` on drivers before 12.8.
    pub fn batches(&self) -> Option<impl Fn()> {
        let signature = self.batch?;
        Some(move || {
            for at in (0..self.lens.len()).step_by(BATCH) {
                let [d, s, l] = [&self.dsts, &self.srcs, &self.lens].map(|all| all[at..].as_ptr());
                let (count, on) = (BATCH.min(self.lens.len() - at), self.stream);
                // SAFETY: `new` has its caller's promise, and each column has `count` rows left.
                let code = unsafe {
                    match signature {
                        Signature::New(call) => call(d, s, l, count, &STREAM_ORDER, &0, 1, on),
                        Signature::Old(call) => {
                            call(d, s, l, count, &STREAM_ORDER, &0, 1, &mut 0, on)
                        }
                    }
                };
                assert_eq!(code, 0);
            }
            self.finish();
        })
    }

    fn finish(&self) {
        // SAFETY: the stream is never destroyed.
        assert_eq!(unsafe { (self.synchronize)(self.stream) }, 0);
    }
}
