//! The simulator seldom crashes and never differs from itself, so these parts of the report would
//! otherwise first run on a GPU.

use crate::abilities::Abilities;
use crate::answer::{Answer, Refusal};
use crate::journal::see;
use crate::lab::{Lab, Outcome, Stop};
use crate::report::rows;
use crate::runner::Probe;

pub fn run(simulator: &Abilities) {
    let probe = Probe::new("")
        .case("a rough driver", |lab| play(lab, true))
        .case("a smooth one", |lab| play(lab, false))
        .case("a crash that no question explains", |lab| lab.alone((), |()| std::process::abort()));
    let observed = probe.run(simulator);
    let rows = rows(&[&observed[0], &observed[1]]);
    let rough: Vec<_> =
        rows.iter().map(|row| (row.question, row.answers[0], row.differs)).collect();
    let expected = [
        ("crash", "crashes [signal 6]", true),
        ("poison", "700 ILLEGAL_ADDRESS [a call]", true),
        ("detail", "same [true]", false),
    ];
    assert_eq!(rough, expected);
    assert!(observed[0].stop.is_none() && matches!(observed[2].stop, Some(Stop::Lost(_))));
}

fn play(lab: &Lab, rough: bool) -> Outcome {
    lab.alone(rough, |rough| {
        see("crash", || -> Answer {
            if rough { std::process::abort() } else { Ok(()) }
        });
        see("poison", || Refusal::check("a call", if rough { 700 } else { 0 }));
        see("detail", || Ok(format!("same [{rough}]")));
        Ok(())
    })
}
