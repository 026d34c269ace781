//! What those protocols name of the library's other layers, cut down to the parts that they use.

#![allow(dead_code, reason = "some parts are only named, on paths that no story takes")]

pub mod cleanup {
    pub fn enter() -> crate::Result<()> {
        Ok(())
    }
}

pub mod export {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    pub struct Loan;
    /// Whether the block is free.
    pub type Owner = Arc<AtomicBool>;

    pub fn take_back(_: Vec<Loan>, _: bool, owner: Owner) {
        assert!(!owner.swap(true, SeqCst));
    }
}

pub mod key {
    #[derive(Clone, Copy)]
    pub struct Location;

    #[derive(Clone, Copy)]
    pub struct Credential {
        pub issuer: crate::PeerId,
        pub serial: u64,
        pub secret: [u64; 2],
        pub location: Location,
    }
}

pub mod monitor {
    /// No wait times out, so one that nothing ends shows as a story that never does.
    pub mod wait {
        use std::time::Duration;

        #[derive(Clone, Copy)]
        pub struct Deadline;

        impl Deadline {
            pub fn after(_: Duration) -> Self {
                Self
            }
        }

        pub struct Wait;

        impl Wait {
            pub fn new(_: &&str, _: crate::PeerId, _: Deadline) -> Self {
                Self
            }

            pub fn nap(&self, _: Duration) -> crate::Result<()> {
                shuttle::thread::yield_now();
                Ok(())
            }
        }
    }
}

pub mod os {
    pub(crate) use crate::tables;

    pub mod fd {
        /// The address of the memory.
        pub struct Fd(pub usize);
    }

    pub mod shared {
        use super::fd::Fd;

        pub enum PeerAccess {
            Read,
        }

        pub struct SharedMemory(usize);

        impl SharedMemory {
            /// Only its start exists, which has more rows than any story takes.
            pub fn create(_: &str, _: usize, _: PeerAccess) -> Result<(Self, Fd), ()> {
                let start = Box::into_raw(Box::new([0u64; 40])) as usize;
                Ok((Self(start), Fd(start)))
            }

            pub fn open(fd: &Fd, _: usize, _: PeerAccess) -> Result<Self, ()> {
                Ok(Self(fd.0))
            }

            pub fn as_ptr(&self) -> *mut u8 {
                self.0 as *mut u8
            }
        }
    }
}

pub mod runtime {
    use std::time::Duration;

    pub struct Config {
        pub hang_soft: Duration,
    }

    pub fn config() -> Config {
        Config { hang_soft: Duration::MAX }
    }

    pub fn check_not_forked() -> crate::Result<()> {
        Ok(())
    }

    pub fn is_running() -> bool {
        true
    }

    pub fn is_exiting() -> bool {
        false
    }

    pub use {
        is_exiting as is_forked_child, is_exiting as other_thread_is_exiting,
        is_running as has_started,
    };
}

pub mod scheduler {
    use crate::PeerId;

    pub enum Queue {
        Connect(PeerId),
        Keep(PeerId),
        Log,
        Quick,
    }

    impl Queue {
        pub fn run(self, job: impl FnOnce() + Send + 'static) {
            crate::link::spawn(job);
        }

        /// No story lasts that long.
        pub fn run_after(self, _: std::time::Duration, _: impl FnOnce()) {}
    }
}

pub mod handle {
    /// Messages cross a link as they are.
    pub fn encode<T: Copy>(message: &T) -> T {
        *message
    }
}
