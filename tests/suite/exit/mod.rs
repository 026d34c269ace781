//! Exit in every order, and hangs.

pub fn tests() -> Vec<testkit::Test> {
    Vec::new()
}
