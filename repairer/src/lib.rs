//! Finds Machines that need repair, and asks for it. It knows no provider and runs once: the controllers act.
//!
//! `observe` reads the objects, `plan` decides for one pool at a time, and `execute` stores the requests.

mod execute;
mod lease;
mod observe;
mod plan;

use anyhow::Result;
use drover_api::{Amount, ConditionMatch, RepairAction, RepairPolicy, Span, Timestamp};
pub use lease::manager;
pub use plan::{Decision, Finding};

/// The settings of pools that leave them out, and of lone Machines.
#[derive(Clone, Debug)]
pub struct Policy {
    pub unhealthy_after: Span,
    pub join_timeout: Span,
    pub max_unhealthy: Amount,
    pub steps: Vec<RepairAction>,
    pub conditions: Vec<ConditionMatch>,
}

impl Default for Policy {
    fn default() -> Self {
        let steps = vec![RepairAction::Reboot, RepairAction::Recreate];
        Self {
            unhealthy_after: Span::minutes(5),
            join_timeout: Span::minutes(15),
            max_unhealthy: Amount::Percent(40),
            steps,
            conditions: Vec::new(),
        }
    }
}

impl Policy {
    fn overridden(&self, own: &RepairPolicy) -> Self {
        Self {
            unhealthy_after: own.unhealthy_after.unwrap_or(self.unhealthy_after),
            join_timeout: own.join_timeout.unwrap_or(self.join_timeout),
            max_unhealthy: own.max_unhealthy.unwrap_or(self.max_unhealthy),
            steps: own.steps.as_ref().unwrap_or(&self.steps).clone(),
            conditions: own.conditions.as_ref().unwrap_or(&self.conditions).clone(),
        }
    }
}

#[derive(Default)]
pub struct Options {
    /// `None` for all.
    pub namespace: Option<String>,
    pub cluster: Option<String>,
    pub dry_run: bool,
    pub defaults: Policy,
}

/// One finding for each Machine that is down.
pub async fn run(client: &kube::Client, options: &Options, now: Timestamp) -> Result<Vec<Finding>> {
    let (mut findings, mut outcome) = (Vec::new(), Ok(()));
    for pool in observe::pools(client, options, now).await? {
        let mut plan = plan::plan(&pool, now);
        if !options.dry_run {
            // A pool whose objects cannot be changed keeps no other from being repaired.
            outcome = outcome.and(execute::ask(client, &pool, &mut plan, now).await);
        }
        findings.extend(plan.findings);
    }
    outcome.map(|()| findings)
}
