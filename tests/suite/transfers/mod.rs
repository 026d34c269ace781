//! Moving blocks through the cache.

pub fn tests() -> Vec<testkit::Test> {
    Vec::new()
}
