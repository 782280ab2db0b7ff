//! Waits that grow with each failure.

use drover_api::{SignedDuration, Timestamp};

use super::{now, outside};

/// The first wait and the longest.
#[derive(Clone, Copy, Debug)]
pub struct Pace(pub SignedDuration, pub SignedDuration);

impl Pace {
    pub const fn millis(first: i64, longest: i64) -> Self {
        Self(SignedDuration::from_millis(first), SignedDuration::from_millis(longest))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backoff {
    pub failures: u32,
    pub until: Timestamp,
}

impl Backoff {
    /// Doubles the wait. Up to half of it is left to chance, so that callers who failed together retry apart.
    pub fn fail(&mut self, now: Timestamp, Pace(first, longest): Pace) {
        let wait = first.saturating_mul(1 << self.failures.min(24)).min(longest);
        self.until = now + wait.mul_f64(0.5 + outside::chance() / 2.0);
        self.failures = self.failures.saturating_add(1);
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        now >= self.until
    }
}

/// How long it is until `time`; zero if that has passed.
pub fn until(time: Timestamp) -> std::time::Duration {
    time.duration_since(now()).try_into().unwrap_or_default()
}

pub fn since(time: Timestamp) -> std::time::Duration {
    now().duration_since(time).try_into().unwrap_or_default()
}

/// Keeps the earliest of the times at which something falls due.
pub fn keep_earliest(earliest: &mut Option<Timestamp>, time: Timestamp) {
    *earliest = Some(earliest.map_or(time, |known| known.min(time)));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn waits_grow_to_a_bound_and_are_spread_out() {
        let wait_after = |failures| {
            let mut backoff = Backoff { failures, ..Backoff::default() };
            backoff.fail(Timestamp::UNIX_EPOCH, Pace::millis(1_000, 60_000));
            backoff.until.as_millisecond()
        };
        for (failures, longest) in [(0, 1_000), (3, 8_000), (u32::MAX, 60_000)] {
            let waits: BTreeSet<_> = (0..100).map(|_| wait_after(failures)).collect();
            assert!(waits.len() > 50, "{waits:?}");
            assert!(waits.iter().all(|wait| (longest / 2..=longest).contains(wait)), "{waits:?}");
        }
    }
}
