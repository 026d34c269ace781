//! What keeps other libraries' arrays allocated. Any thread may drop it.

use super::storages::Storages;

/// For one array.
pub enum KeepAlive {
    Storage(Storages),
    Other(Box<dyn Send + Sync>),
}

impl KeepAlive {
    pub fn other(owner: impl Send + Sync + 'static) -> Self {
        Self::Other(Box::new(owner))
    }
}

/// For many arrays. PyTorch's need no allocation each, and are let go of in one job.
#[derive(Default)]
pub struct KeptArrays {
    pub storages: Storages,
    others: Vec<Box<dyn Send + Sync>>,
}

impl KeptArrays {
    #[inline]
    pub fn add(&mut self, keep: Option<KeepAlive>) {
        match keep {
            Some(KeepAlive::Storage(storage)) => self.storages.append(storage),
            Some(KeepAlive::Other(other)) => self.others.push(other),
            None => {}
        }
    }
}
