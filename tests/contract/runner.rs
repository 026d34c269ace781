//! Runs a probe's cases, each in processes of its own, within the probe's time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use cuda_ipc_cache::Kind;

use crate::abilities::Abilities;
use crate::journal::Journal;
use crate::lab::{Driver, Lab, Outcome, Stop};

const PROBE_TIME: Duration = Duration::from_secs(60);
/// Most of a case's time goes on making contexts.
const CASES_AT_ONCE: usize = 4;

pub struct Probe {
    pub title: &'static str,
    pub cases: Vec<Case>,
    /// It watches the GPU's time or free memory, which another case would disturb.
    one_at_a_time: bool,
}

pub struct Case {
    pub name: String,
    play: Box<dyn Fn(&Lab) -> Outcome + Sync>,
}

/// What one driver did in one case.
pub struct Observed {
    pub answers: Vec<(String, String)>,
    pub stop: Option<Stop>,
}

impl Probe {
    pub fn new(title: &'static str) -> Self {
        Self { title, cases: Vec::new(), one_at_a_time: false }
    }

    pub fn one_at_a_time(self) -> Self {
        Self { one_at_a_time: true, ..self }
    }

    pub fn case(mut self, name: &str, play: impl Fn(&Lab) -> Outcome + Sync + 'static) -> Self {
        self.cases.push(Case { name: name.into(), play: Box::new(play) });
        self
    }

    pub fn for_kinds(self, name: &str, kinds: &[Kind], play: fn(&Lab, Kind) -> Outcome) -> Self {
        let add =
            |probe: Self, &kind| probe.case(&format!("{name}: {kind}"), move |lab| play(lab, kind));
        kinds.iter().fold(self, add)
    }

    pub fn run(&self, abilities: &Abilities) -> Vec<Observed> {
        let (deadline, next) = (Instant::now() + PROBE_TIME, AtomicUsize::new(0));
        let observed: Vec<_> = self.cases.iter().map(|_| OnceLock::new()).collect();
        let work = || {
            let mut indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            while let Some(index) = indices.next().filter(|index| *index < self.cases.len()) {
                observed[index].get_or_init(|| self.cases[index].run(abilities, deadline));
            }
        };
        // Each simulated case has a machine of its own.
        let shares_the_gpu = self.one_at_a_time && matches!(abilities.driver, Driver::Real);
        let threads = if shares_the_gpu { 1 } else { CASES_AT_ONCE };
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        observed.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

impl Case {
    /// A question that costs its process has that for an answer, and the case starts again without it.
    fn run(&self, abilities: &Abilities, deadline: Instant) -> Observed {
        let file = tempfile::NamedTempFile::new().expect("a journal");
        let journal = Journal(file.path().into());
        let outcome = loop {
            let fatal_before = journal.fatal_questions().len();
            let play = || (self.play)(&Lab::new(abilities, &journal, deadline));
            let panicked = |_| Err(Stop::Failed("the case panicked; see standard error".into()));
            let outcome = catch_unwind(AssertUnwindSafe(play)).unwrap_or_else(panicked);
            if let Err(Stop::Lost(how)) = &outcome {
                journal.blame(how);
            }
            if journal.fatal_questions().len() == fatal_before {
                break outcome;
            }
        };
        let mut answers: Vec<(String, String)> = Vec::new();
        for (question, answer) in journal.answers() {
            match answers.iter_mut().find(|(earlier, _)| *earlier == question) {
                Some(_) if journal.fatal_questions().is_empty() => {
                    panic!("{question:?} is asked twice")
                }
                // The last run is the one that reached the end.
                Some((_, earlier)) => *earlier = answer,
                None => answers.push((question, answer)),
            }
        }
        Observed { answers, stop: outcome.err() }
    }
}
