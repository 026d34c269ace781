//! Getting memory back.

pub fn tests() -> Vec<testkit::Test> {
    Vec::new()
}
