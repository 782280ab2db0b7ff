//! Waits for a new cluster, and stops as soon as it is known that it will not come up.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use drover_api::{Activity, Cluster, Condition, Span, Truth, VM_GONE, Verdict};

use super::submit::Submitted;
use crate::{
    family::current_verdict,
    management::{Management, plain},
    terminal::Progress,
};

/// A stall that the next object mends is not worth stopping for.
const STALL_GRACE: Duration = Duration::from_secs(2);
/// The first few objects tell how it is going. The rest are asked in their turn.
const ASKED_AT_ONCE: usize = 8;

pub enum Outcome {
    Ready,
    /// The object that is at fault, and why.
    Stalled(String),
    TimedOut(String),
}

/// A pool replaces a VM that has vanished at once. It reports one only if the replacement vanishes too.
fn has_failed(verdict: &Verdict) -> bool {
    verdict.activity == Activity::Stalled || verdict.reason == VM_GONE
}

pub async fn until_ready(name: &str, submitted: &[Submitted], timeout: Span) -> Result<Outcome> {
    let (mut progress, began) = (Progress::start(format!("Waiting for Cluster {name}")), Instant::now());
    let mut waiting: Vec<_> = submitted.iter().filter(|object| object.is_drovers).collect();
    // What the Cluster says comes first, since all the others wait for it.
    waiting.sort_by_key(|object| !object.title.starts_with("Cluster "));
    let mut last_moving = began;
    loop {
        let mut unready = Vec::new();
        for object in std::mem::take(&mut waiting) {
            if unready.len() < ASKED_AT_ONCE {
                let verdict = read_verdict(object).await?;
                if verdict.ready == Truth::True {
                    progress.done(&format!("{} is ready", object.title));
                    continue;
                }
                // While the first VM boots, its own pool knows more than the Cluster does.
                let rank = (!has_failed(&verdict), verdict.reason == "WaitingForControlPlane");
                unready.push((rank, has_failed(&verdict), format!("{}: {}", object.title, verdict.message)));
            }
            waiting.push(object);
        }
        let Some((_, failed, message)) = unready.into_iter().min_by_key(|(rank, ..)| *rank) else {
            return Ok(Outcome::Ready);
        };
        if !failed {
            last_moving = Instant::now();
        }
        if last_moving.elapsed() > STALL_GRACE {
            return Ok(Outcome::Stalled(message));
        }
        if began.elapsed() > timeout.as_std() {
            return Ok(Outcome::TimedOut(message));
        }
        progress.update(one_line(&message));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A message that quotes a console is cut down to its first line and its last.
fn one_line(message: &str) -> String {
    let mut lines = message.lines();
    let ends = [lines.next(), lines.next_back()];
    Vec::from_iter(ends.into_iter().flatten()).join(" ")
}

async fn read_verdict(object: &Submitted) -> Result<Verdict> {
    let stored = object.api.get(&object.name).await.map_err(plain)?;
    let conditions: Option<Vec<Condition>> = serde_json::from_value(stored.data["status"]["conditions"].clone()).ok();
    Ok(current_verdict(&stored.metadata, conditions.as_deref()))
}

/// Deletes a cloud cluster that this run has declared and the manager's checks have refused, so that the next run can
/// ask for something else. Returns whether it did.
pub async fn withdraw_if_refused(management: &Management, name: &str, submitted: &[Submitted]) -> Result<bool> {
    let cluster: Cluster = management.named(name).await?;
    let record = cluster.record();
    let is_all_new = submitted.iter().all(|object| object.is_new || !object.is_drovers);
    if !cluster.spec.provider.is_cloud() || !is_all_new || record.has_passed_preflight() {
        return Ok(false);
    }
    if let Err(error) = crate::delete::delete(management, &cluster, Span::minutes(1)).await {
        bail!("Cluster {name} was refused, and cannot be taken back: {error}");
    }
    Ok(true)
}
