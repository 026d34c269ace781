//! Prints each probe as soon as it is over, so that a run which is cut short still says something.

use std::process::ExitCode;

use crate::abilities::Abilities;
use crate::lab::Stop;
use crate::runner::{Observed, Probe};

const COLUMNS: [&str; 2] = ["simulator", "real driver"];

#[derive(Default)]
pub struct Report {
    compares: bool,
    questions: usize,
    /// The number of the probe, for each.
    differences: Vec<usize>,
    skipped: usize,
    not_run: usize,
}

impl Report {
    pub fn begin(simulator: &Abilities, real: Option<&Abilities>) -> Self {
        for (column, Abilities { has, .. }) in
            COLUMNS.iter().zip([Some(simulator), real].into_iter().flatten())
        {
            println!("{column}: version {}, {} x {}", has.version, has.gpus, has.name);
        }
        match real {
            Some(_) => println!(
                "A line that starts with ≠ differs. What is in [brackets] is not compared."
            ),
            None => {
                println!("These are the simulator's answers. CIC_TEST_DRIVER=real adds a GPU's.")
            }
        }
        Self { compares: real.is_some(), ..Self::default() }
    }

    /// `columns` has, for each driver, what it did in each case.
    pub fn add(&mut self, number: usize, probe: &Probe, columns: &[Vec<Observed>]) {
        println!();
        print_row(false, &format!("{number}. {}", probe.title), &COLUMNS[..columns.len()]);
        for (index, case) in probe.cases.iter().enumerate() {
            println!("  {}", case.name);
            let observed: Vec<_> = columns.iter().map(|column| &column[index]).collect();
            for Row { question, answers, differs } in rows(&observed) {
                print_row(differs, &format!("  {question}"), &answers);
                self.questions += 1;
                self.differences.extend(differs.then_some(number));
            }
            for (column, stop) in
                COLUMNS.iter().zip(observed).filter_map(|(c, o)| Some((c, o.stop.as_ref()?)))
            {
                println!("    {column}: {stop}");
                match stop {
                    Stop::Skipped(_) => self.skipped += 1,
                    _ => self.not_run += 1,
                }
            }
        }
    }

    pub fn end(mut self) -> ExitCode {
        let Self { questions, skipped, not_run, .. } = self;
        print!("\n{questions} questions; {skipped} cases skipped; {not_run} could not run");
        if self.compares {
            print!("; {} answers differ", self.differences.len());
            self.differences.dedup();
            print!(", in probes {:?}", self.differences);
        }
        println!();
        u8::from(not_run > 0).into()
    }
}

pub struct Row<'a> {
    pub question: &'a str,
    pub answers: Vec<&'a str>,
    pub differs: bool,
}

/// A driver that finished a case without coming to a question has taken another path, and so differs.
pub fn rows<'a>(observed: &[&'a Observed]) -> Vec<Row<'a>> {
    let mut questions = Vec::new();
    for (question, _) in observed.iter().flat_map(|observed| &observed.answers) {
        if !questions.contains(&question) {
            questions.push(question);
        }
    }
    let row = |question: &'a String| {
        let answer = |observed: &&'a Observed| {
            let found = observed.answers.iter().find(|(asked, _)| asked == question);
            found
                .map(|(_, answer)| answer.as_str())
                .or(observed.stop.is_none().then_some("not reached"))
        };
        let answers: Vec<_> = observed.iter().map(answer).collect();
        let compared: Vec<_> =
            answers.iter().flatten().map(|answer| answer.split(" [").next()).collect();
        let differs = compared.windows(2).any(|pair| pair[0] != pair[1]);
        Row {
            question,
            answers: answers.iter().map(|answer| answer.unwrap_or("-")).collect(),
            differs,
        }
    };
    questions.into_iter().map(row).collect()
}

fn print_row(differs: bool, question: &str, answers: &[&str]) {
    let answers: String = answers.iter().map(|answer| format!(" | {answer:56}")).collect();
    let line = format!("{} {question:58}{answers}", if differs { '≠' } else { ' ' });
    println!("{}", line.trim_end());
}
