//! One line of the doctor's report.

use serde::{Deserialize, Serialize};

use crate::output::Page;

#[derive(Serialize, Deserialize)]
pub struct Check {
    name: String,
    pub status: Status,
    detail: String,
    /// What to change.
    cure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// The hardware or driver has no such thing.
    Absent,
    /// Sharing works, but some of it is slower or missing until something is changed.
    Warning,
    Failed,
}

impl Check {
    /// As in the library's errors, the cure in `message` follows a semicolon.
    pub fn new(name: &str, status: Status, message: &str) -> Self {
        let (detail, cure) =
            message.split_once("; ").map_or((message, None), |(a, b)| (a, Some(b)));
        Self { name: name.into(), status, detail: detail.into(), cure: cure.map(String::from) }
    }

    pub fn ok(name: &str, message: &str) -> Self {
        Self::new(name, Status::Ok, message)
    }

    pub fn warning(name: &str, message: &str) -> Self {
        Self::new(name, Status::Warning, message)
    }

    pub fn failed(name: &str, message: &str) -> Self {
        Self::new(name, Status::Failed, message)
    }

    pub fn print(&self, page: &mut Page) {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Absent => "absent",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        page.line(format_args!("  {status:8} {:14} {}", self.name, self.detail));
        if let Some(cure) = &self.cure {
            page.line(format_args!("  {:8} {:14} -> {cure}", "", ""));
        }
    }
}
