//! Writes the statuses of a pool and its sets.

use std::sync::Arc;

use drover_api::{MachineSet, PoolStatus, SignedDuration, Verdict};
use futures::future::{OptionFuture, join_all};
use kube::Resource;

use super::{kind::PoolKind, member::Member, observe::Pool, status};
use crate::runtime::{self, Key, Next, Result};

/// Counts that are merely moving are written at most this often.
pub const PROGRESS: SignedDuration = SignedDuration::from_secs(1);

impl<P: PoolKind> Pool<'_, P> {
    pub async fn report(&self, members: &[Member], verdict: &Verdict) -> Result<Next> {
        self.report_with(&self.sets, members, verdict).await
    }

    /// Writes the statuses that differ: news at once, and mere progress now and then.
    pub async fn report_with(&self, sets: &[Arc<MachineSet>], members: &[Member], verdict: &Verdict) -> Result<Next> {
        let (meta, before) = (self.object.meta(), self.object.pool_status());
        let verdict = self.kept_because().unwrap_or_else(|| verdict.clone());
        let verdict = &self.cx.failures.overlay::<P>(&Key::of(meta), verdict);
        let newest = self.sets.iter().max_by_key(|set| set.revision());
        let newer_image = self.site.as_ref().zip(newest).and_then(|(site, set)| crate::launch::newer_image(site, set));
        let mut own = status::status(meta, self.object.pool(), before, &self.roster(members, None), verdict, self.now);
        own.newer_image = newer_image.unwrap_or_else(|| before?.newer_image.clone());
        let children =
            sets.iter().filter(|set| set.meta().uid != meta.uid).map(|set| (set, self.set_status(set, members)));
        let children: Vec<_> = children.filter(|(set, status)| set.status.as_ref() != Some(status)).collect();
        if children.is_empty() && before == Some(&own) {
            return Ok(Next::default());
        }
        let due = self.remember(|memory| memory.reported) + PROGRESS;
        if runtime::now() < due && !status::is_news(before, &own) {
            return Ok(Next::at(due));
        }
        self.remember(|memory| memory.reported = runtime::now());
        let of_sets = join_all(children.iter().map(|(set, status)| self.cx.sets.set_status(set.meta(), status)));
        let of_pool = OptionFuture::from((before != Some(&own)).then(|| P::store(self.cx).set_status(meta, &own)));
        let (of_sets, of_pool) = tokio::join!(of_sets, of_pool);
        of_sets.into_iter().chain(of_pool).collect::<Result<()>>().map(|()| Next::default())
    }

    pub fn is_report_due(&self) -> bool {
        self.now >= self.remember(|memory| memory.reported) + PROGRESS
    }

    fn set_status(&self, set: &MachineSet, members: &[Member]) -> PoolStatus {
        let roster = &self.roster(members, Some(set));
        let verdict = status::verdict(set.spec.pool.replicas.unwrap_or_default(), roster, false);
        status::status(set.meta(), &set.spec.pool, set.status.as_ref(), roster, &verdict, self.now)
    }
}
