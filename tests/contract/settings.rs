//! The simulator's settings that stand for a point where real drivers or machines differ.

use testkit::sim::Config;

use crate::abilities::Abilities;
use crate::lab::Driver;
use crate::runner::{Case, Observed, observe};

/// What the simulator does in `case` with one setting switched, for each as `name=value`.
pub fn with_each_switched(case: &'static Case, simulator: &Abilities) -> Vec<(String, Observed)> {
    let Driver::Simulator(config) = &simulator.driver else { return Vec::new() };
    let text = config.to_string();
    let switched = text.split(',').filter_map(|item| {
        let (name, value) = item.split_once('=')?;
        Some(format!("{name}={}", !value.parse::<bool>().ok()?))
    });
    let switched = switched.chain(["fabric=not_permitted".into()]);
    let run = |setting: String| {
        let config: Config = format!("{text},{setting}").parse().expect("a setting");
        let abilities = Abilities { driver: Driver::Simulator(config), ..simulator.clone() };
        (setting, observe(&[case], &abilities).remove(0))
    };
    std::thread::scope(|scope| {
        let running = Vec::from_iter(switched.map(|setting| scope.spawn(move || run(setting))));
        running.into_iter().map(|thread| thread.join().expect("no panic")).collect()
    })
}
