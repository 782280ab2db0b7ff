//! Turns a pool's plan into writes to its Machines, and makes them.

use drover_api::{Machine, MachineSet, keys, names};
use futures::{StreamExt, stream};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    course::Course,
    kind::PoolKind,
    member::Member,
    observe::Pool,
    plan::{Action, Source},
    template::Stamp,
};
use crate::runtime::{Entry, Error, Key, Result, entry_meta};

/// A long scale-up looks again this often, so that an edit made meanwhile is obeyed.
pub const WRITES_A_ROUND: usize = 250;
const WRITES_AT_ONCE: usize = 16;

pub enum Write<'a> {
    Create(Box<Machine>),
    Patch(&'a Machine, Value),
    Delete(&'a Entry<Machine>),
}

impl<P: PoolKind> Pool<'_, P> {
    pub fn writes(&self, actions: &[Action], course: &Course) -> Vec<Write<'_>> {
        let mut sources =
            [course.goal, course.fallback.unwrap_or(course.goal)].map(|set| (Stamp::of(set), self.free_names(set)));
        let origin = self.origin();
        let write = |action: &Action| {
            let machine = |index: &usize| self.machines[*index].as_deref().ok();
            Some(match action {
                Action::Create(source, zone) => {
                    let (stamp, names) = &mut sources[usize::from(*source == Source::LastGood)];
                    Write::Create(Box::new(stamp.machine(
                        names.next()?,
                        zone.clone(),
                        &origin,
                        *source == Source::Spare,
                    )))
                }
                Action::Delete(index) => Write::Delete(&self.machines[*index]),
                Action::Move(index) => Write::Patch(machine(index)?, sources[0].0.move_patch(machine(index)?, None)),
                Action::Update(index) => {
                    Write::Patch(machine(index)?, sources[0].0.move_patch(machine(index)?, Some(&origin)))
                }
            })
        };
        actions.iter().take(WRITES_A_ROUND).filter_map(write).collect()
    }

    /// These wait until the membership is right, so that no Machine is written twice in a round.
    pub fn live_writes<'m>(&'m self, members: &'m [Member]) -> Vec<Write<'m>> {
        let is_over = members.iter().all(|member| member.needs.is_none() && member.is_available());
        let mut writes = Vec::new();
        for set in &self.sets {
            let stamp = Stamp::of(set);
            // A hook that its controller has just removed from a busy Machine must not be put back.
            let open = self.roster(members, Some(set)).into_iter().filter(|(_, member)| {
                (member.spare || !member.is_stamped)
                    && !(member.leaving || member.untouchable || member.is_busy() || member.has_failed())
            });
            let patches = open.filter_map(|(entry, member)| {
                let machine = entry.as_deref().ok()?;
                // A spare that has taken a lost Machine's place is a spare no more.
                let promotion =
                    || (member.spare && is_over).then(|| json!({"metadata": {"annotations": {keys::SPARE: null}}}));
                Some(Write::Patch(machine, stamp.live_patch(machine).or_else(promotion)?))
            });
            writes.extend(patches.take(WRITES_A_ROUND));
        }
        writes
    }

    /// The names follow from the pool's resource version, which moves only after a round's creates are answered.
    /// So a round that is cut short is repeated under the same names, and a create that lands late is not doubled.
    fn free_names(&self, set: &MachineSet) -> impl Iterator<Item = String> {
        let (meta, parent) = (self.object.meta(), set.name_any());
        let salt = [&meta.uid, &meta.resource_version].map(|part| part.as_deref().unwrap_or_default());
        let names = (0_u64..)
            .map(move |serial| names::child(&parent, &names::digest(&[salt[0], salt[1], &serial.to_string()], 5)));
        let mut handed_out = std::collections::HashSet::new();
        names.filter(move |name| {
            self.cx.machines.entry(&Key::beside(meta, name)).is_none() && handed_out.insert(name.clone())
        })
    }

    pub async fn write(&self, writes: Vec<Write<'_>>) -> Result<()> {
        let machines = &self.cx.machines;
        let write = async |write: Write<'_>| match write {
            Write::Create(machine) => machines.create(machine.meta(), &machine).await,
            Write::Patch(machine, patch) => machines.patch(machine.meta(), patch).await,
            Write::Delete(entry) => machines.delete(entry_meta(entry)).await,
        };
        // After a failure no more of its kind are begun. Other kinds go on, since admission may refuse only one.
        // Those in flight are seen to their end, so that the store learns of them.
        let failures = Mutex::new(Vec::new());
        let attempts: Vec<_> = writes
            .into_iter()
            .map(|next| async {
                let kind = std::mem::discriminant(&next);
                let has_failed = failures.lock().iter().any(|(failed, _)| *failed == kind);
                if !has_failed && let Err(error) = write(next).await {
                    failures.lock().push((kind, error));
                }
            })
            .collect();
        stream::iter(attempts).buffer_unordered(WRITES_AT_ONCE).count().await;
        let errors = failures.into_inner().into_iter().map(|(_, error)| error);
        errors.max_by_key(Error::is_refusal).map_or(Ok(()), Err)
    }
}
