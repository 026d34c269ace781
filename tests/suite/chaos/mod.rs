//! Random operations, faults and kills in several processes.

pub fn tests() -> Vec<testkit::Test> {
    Vec::new()
}
