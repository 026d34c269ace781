//! The controls as text, for the environment and the C interface.

use std::time::Duration;

use super::{Controls, rule_index};
use crate::Error;
use crate::config::for_each_item;

impl Controls {
    /// Applies controls written as in `CUDA_SIM_CONTROLS`, such as `record,delay=cuMemMap:2000`.
    pub fn apply(&self, text: &str) -> Result<(), Error> {
        for_each_item(text, |name, value| {
            self.apply_one(name, &value.split(':').collect::<Vec<_>>())
        })
    }

    fn apply_one(&self, name: &str, values: &[&str]) -> Option<()> {
        let known = |symbol| rule_index(symbol).map(|_| symbol);
        match (name, values) {
            ("record", [on]) => self.record(on.parse().ok()?),
            ("no_bytes", [on]) => self.no_bytes(on.parse().ok()?),
            ("no_device", [on]) => self.no_device(on.parse().ok()?),
            ("clear_calls", ["true"]) => self.clear_calls(),
            ("pause_streams", ["true"]) => self.pause_streams(),
            ("resume_streams", ["true"]) => self.resume_streams(),
            ("shut_down", ["true"]) => self.shut_down(),
            ("reset", ["true"]) => self.reset(),
            ("shut_down_at", [n]) => self.shut_down_at(n.parse().ok()?),
            ("sticky_error", [code]) => self.sticky_error(code.parse().ok()?),
            ("hang", [symbol]) => self.hang(known(symbol)?),
            ("release", [symbol]) => self.release(known(symbol)?),
            ("hide", [symbol]) => self.hide(known(symbol)?),
            ("delay", [symbol, micros]) => {
                self.delay(known(symbol)?, Duration::from_micros(micros.parse().ok()?))
            }
            ("fail_nth", [symbol, n, code]) => {
                self.fail_nth(known(symbol)?, n.parse().ok()?, code.parse().ok()?)
            }
            ("fail_from", [symbol, n, code]) => {
                self.fail_from(known(symbol)?, n.parse().ok()?, code.parse().ok()?)
            }
            _ => return None,
        }
        Some(())
    }

    /// A figure by the name that `cuSimRead` takes.
    pub(crate) fn read(&self, what: &str) -> Option<u64> {
        match what.strip_prefix("hung:") {
            Some(symbol) => rule_index(symbol).map(|_| self.hung_threads(symbol).into()),
            None => {
                self.resources().get(what).or_else(|| rule_index(what).map(|_| self.count(what)))
            }
        }
    }
}
