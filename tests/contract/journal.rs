//! The file in which a case's processes write each question before they put it to the driver, and
//! then its answer. If one crashes or hangs, the open question says where.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use crate::answer::{Answer, Shown};

pub const VARIABLE: &str = "CIC_CONTRACT_JOURNAL";

const ASKED: &str = "asked";
const ANSWERED: &str = "answered";
/// An answer that cost the process. The case runs again, without that question.
const FATAL: &str = "fatal";

pub struct Journal(pub PathBuf);

/// Observes one thing, inside a case's process. Gives the value, if the driver gave one.
pub fn see<T: Shown>(question: &str, ask: impl FnOnce() -> Answer<T>) -> Option<T> {
    let journal = Journal::of_this_process();
    if journal.fatal_questions().iter().any(|fatal| fatal == question) {
        return None;
    }
    journal.append(ASKED, question, "");
    let answer = ask();
    match &answer {
        Ok(value) => journal.answer(question, &value.shown()),
        Err(refusal) if !refusal.poisons() => journal.answer(question, &refusal.to_string()),
        Err(refusal) => {
            journal.append(FATAL, question, &refusal.to_string());
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit(1) }
        }
    }
    answer.ok()
}

impl Journal {
    pub fn of_this_process() -> Self {
        Self(std::env::var_os(VARIABLE).expect("this is a case's process").into())
    }

    fn append(&self, what: &str, question: &str, answer: &str) {
        let line = format!("{what}\t{question}\t{answer}\n");
        let file = File::options().append(true).open(&self.0);
        file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the journal is written");
    }

    fn lines(&self) -> Vec<[String; 3]> {
        let text = std::fs::read_to_string(&self.0).expect("the journal is read");
        let fields =
            |line: &str| Vec::from_iter(line.split('\t').map(String::from)).try_into().ok();
        text.lines().filter_map(fields).collect()
    }

    pub fn answer(&self, question: &str, answer: &str) {
        self.append(ANSWERED, question, answer);
    }

    /// Makes the end of a process the answer to the open question. False if none is open.
    pub fn blame(&self, ending: &str) -> bool {
        let open = self.lines().pop().filter(|[what, ..]| what == ASKED);
        open.inspect(|[_, question, _]| self.append(FATAL, question, ending)).is_some()
    }

    pub fn fatal_questions(&self) -> Vec<String> {
        let fatal = self.lines().into_iter().filter(|[what, ..]| what == FATAL);
        fatal.map(|[_, question, _]| question).collect()
    }

    /// Each question with its answer, in order, over all the runs of the case.
    pub fn answers(&self) -> Vec<(String, String)> {
        let answers = self.lines().into_iter().filter(|[what, ..]| what != ASKED);
        answers.map(|[_, question, answer]| (question, answer)).collect()
    }
}
