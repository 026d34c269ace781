//! Moving blocks through the cache.

mod arrays;
mod checks;
mod completion;
mod costs;
mod failures;
mod kernel;
mod leases;
mod load;
mod model;
mod notifications;
mod ordering;
mod overlaps;
mod queue;
mod rings;
mod scene;
mod shapes;

pub fn tests() -> Vec<testkit::Test> {
    let topics = [
        shapes::tests(),
        arrays::tests(),
        checks::tests(),
        overlaps::tests(),
        completion::tests(),
        leases::tests(),
        ordering::tests(),
        notifications::tests(),
        rings::tests(),
        costs::tests(),
        kernel::tests(),
        failures::tests(),
        load::tests(),
        queue::tests(),
        model::tests(),
    ];
    topics.into_iter().flatten().collect()
}
