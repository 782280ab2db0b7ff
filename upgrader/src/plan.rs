//! Orders the edits of an upgrade.

use anyhow::{Context, Result, bail, ensure};
use drover_api::{Role, UpdatePolicy, Version};
use serde::Serialize;

use crate::{Releases, Unit, Upgrade};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub unit: Unit,
    pub from: Version,
    pub to: Version,
    pub policy: UpdatePolicy,
    /// etcd is saved first.
    pub snapshot: bool,
}

impl Upgrade {
    pub async fn plan(&self, releases: &dyn Releases) -> Result<Vec<Step>> {
        let reported = self.cluster.status.as_ref().and_then(|status| status.version);
        let control_plane = self.units.iter().filter(|unit| unit.role == Role::ControlPlane);
        let start = control_plane
            .clone()
            .map(|unit| unit.oldest)
            .min()
            .or(reported)
            .context("the cluster has never answered; see `drover describe cluster`")?;
        let declared = control_plane.map(|unit| unit.version).max();
        if let Some(unit) = self.units.iter().find(|unit| unit.version > self.to) {
            bail!(
                "{} is at {}, so {} would be a downgrade, which is not supported",
                unit.title(),
                unit.version,
                self.to
            );
        }
        let mut stops = Vec::new();
        if let Some(declared) = declared {
            // What an earlier run declared is finished first.
            stops.extend((declared > start && declared.minor <= start.minor + 1).then_some(declared));
            for minor in stops.last().unwrap_or(&start).minor + 1..self.to.minor {
                let chosen = self.via.iter().find(|version| version.minor == minor).copied();
                let cure = || format!("cannot find the newest v1.{minor}; name one with --via");
                stops.push(match chosen {
                    Some(version) => version,
                    None => releases.newest(minor).await.with_context(cure)?,
                });
            }
            stops.extend((stops.last() != Some(&self.to)).then_some(self.to));
        } else if let Some(why) = self.to.skew_error(start) {
            bail!("the cluster's control plane was made elsewhere, and {why}");
        }
        ensure!(
            self.via.iter().all(|version| version.minor < self.to.minor),
            "--via names versions on the way, which come before {}",
            self.to
        );
        Ok(order(&self.units, start, &stops, self.to, self.policy))
    }
}

/// The control plane goes through `stops`. A worker moves only when the next stop would leave it behind, and at the end.
fn order(units: &[Unit], start: Version, stops: &[Version], to: Version, policy: Option<UpdatePolicy>) -> Vec<Step> {
    let mut units: Vec<_> = units.iter().map(|unit| (unit, unit.oldest, unit.is_overridden)).collect();
    units.sort_by_key(|(unit, ..)| (unit.kind, &unit.name));
    let mut steps: Vec<Step> = Vec::new();
    let mut bring = |role: Role, to: Version, is_due: &dyn Fn(Version) -> bool| {
        let mut is_first = role == Role::ControlPlane;
        for (unit, has, unfinished) in units
            .iter_mut()
            .filter(|(unit, has, unfinished)| unit.role == role && is_due(*has) && (*has < to || *unfinished))
        {
            // If this version has been declared already, etcd was saved before.
            let snapshot = is_first && unit.version != to;
            steps.push(Step { unit: unit.clone(), from: *has, to, policy: policy.unwrap_or(unit.policy), snapshot });
            (*has, *unfinished, is_first) = (to, false, false);
        }
    };
    let mut reached = start;
    for &stop in stops {
        bring(Role::Worker, reached, &|has| has.skew_error(stop).is_some() && has < reached);
        bring(Role::ControlPlane, stop, &|_| true);
        reached = stop;
    }
    bring(Role::Worker, to, &|_| true);
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unit::Kind;

    fn unit(name: &str, oldest: u16, declared: u16) -> Unit {
        let role = if name == "cp" { Role::ControlPlane } else { Role::Worker };
        let (trouble, is_paused, gitops_owner, is_overridden) = Default::default();
        let (kind, policy, [oldest, version]) =
            (Kind::MachineDeployment, UpdatePolicy::Recreate, [oldest, declared].map(|minor| Version::new(minor, 0)));
        Unit {
            kind,
            name: name.into(),
            role,
            version,
            oldest,
            machines: 1,
            policy,
            trouble,
            is_paused,
            gitops_owner,
            is_overridden,
            config: drover_api::MachineConfig::new(role, version),
        }
    }

    fn steps(units: &[Unit], to: u16) -> String {
        let (start, stops): (_, Vec<_>) =
            (units[0].oldest, (units[0].oldest.minor + 1..=to).map(|minor| Version::new(minor, 0)).collect());
        let step = |step: Step| format!("{}{}>{}", if step.snapshot { "*" } else { "" }, step.unit.name, step.to.minor);
        order(units, start, &stops, Version::new(to, 0), None).into_iter().map(step).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn workers_move_as_few_times_as_the_skew_allows() {
        assert_eq!(steps(&[unit("cp", 32, 32), unit("a", 32, 32)], 34), "*cp>33 *cp>34 a>34");
        assert_eq!(
            steps(&[unit("cp", 32, 32), unit("a", 30, 30), unit("b", 32, 32)], 36),
            "*cp>33 a>33 *cp>34 *cp>35 b>35 *cp>36 a>36 b>36"
        );
    }

    #[test]
    fn a_second_run_goes_on_where_the_first_stopped() {
        assert_eq!(steps(&[unit("cp", 32, 33), unit("a", 32, 32)], 34), "cp>33 *cp>34 a>34");
        assert_eq!(steps(&[unit("cp", 34, 34), unit("a", 32, 34), unit("b", 34, 34)], 34), "a>34");
        assert_eq!(steps(&[unit("cp", 34, 34), unit("a", 34, 34)], 34), "");
    }
}
