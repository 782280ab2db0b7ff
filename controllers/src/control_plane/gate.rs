//! The one safety gate: decides which control plane Machine may join, leave or be disrupted, from what etcd says of itself.

use std::collections::BTreeSet;

use drover_api::{SignedDuration, Timestamp, Verdict};

/// `kubeadm join` has given up by then.
const JOIN_WINDOW: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EtcdMember {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub is_learner: bool,
    /// It answers, and knows a leader.
    pub is_healthy: bool,
    pub is_leader: bool,
}

/// A control plane Machine.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    pub machine: String,
    /// What its member is called, once it has a VM.
    pub member: Option<String>,
    pub intent: Intent,
    /// When its VM was launched, if that runs and has not joined yet.
    pub joining_since: Option<Timestamp>,
    pub launched_at: Timestamp,
    /// Why the cluster's load balancers cannot be relied on to reach its API server.
    pub unserved: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Intent {
    /// It is being deleted, and has been drained.
    Drained,
    /// An update or a reboot has begun on its node.
    Disrupted,
    Leave,
    Disrupt,
    Join,
    #[default]
    Stay,
}

pub struct Observed<'a> {
    pub now: Timestamp,
    pub members: &'a [EtcdMember],
    pub seats: &'a [Seat],
    /// How many members there should be.
    pub wanted: usize,
    /// The members without a Machine whose VMs are confirmed gone.
    pub vm_is_gone: &'a BTreeSet<String>,
    /// The Machines whose members this manager has removed.
    pub removed: &'a BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    MoveLeader {
        from: u64,
        to: u64,
    },
    /// With its Machine, if it has one.
    Remove(u64, Option<String>),
    Promote(u64),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Clearance {
    /// The one Machine that may do what it intends.
    pub may_go: Option<String>,
    /// Machines that are being deleted, and have no member.
    pub have_left: BTreeSet<String>,
    /// Why the others wait.
    pub hold: Option<Verdict>,
    /// Neither the manager nor the load balancers reach any API server.
    pub is_api_down: bool,
}

impl Clearance {
    /// Why a Machine that may not go has to wait.
    pub fn obstacle(&self) -> Verdict {
        let turn = || {
            self.may_go
                .as_ref()
                .map(|other| format!("the control plane changes one member at a time, and Machine {other} is first"))
        };
        self.hold.clone().unwrap_or_else(|| {
            Verdict::working("WaitingForTurn", turn().unwrap_or_else(|| "checking etcd's health".into()))
        })
    }
}

fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

pub fn plan(seen: &Observed) -> (Clearance, Option<Action>) {
    let member_of = |seat: &Seat| seen.members.iter().find(|member| Some(&member.name) == seat.member.as_ref());
    let voters = seen.members.iter().filter(|member| !member.is_learner).count();
    let sound = || seen.members.iter().filter(|member| !member.is_learner && member.is_healthy);
    let healthy = sound().count();
    let mut clearance = Clearance::default();
    if healthy < majority(voters) {
        let why = format!(
            "only {healthy} of etcd's {voters} voters are healthy, so nothing is changed; see docs/control-plane.md"
        );
        return (Clearance { hold: Some(Verdict::stalled("QuorumLost", why)), ..clearance }, None);
    }

    let is_leaving = |seat: &&Seat| matches!(seat.intent, Intent::Leave | Intent::Drained);
    // A VM that is ended just as it makes itself a voter leaves a dead one behind.
    let may_yet_vote = |seat: &Seat| {
        seat.joining_since.is_some_and(|since| seen.now < since + JOIN_WINDOW) && !seen.removed.contains(&seat.machine)
    };
    let memberless = seen.seats.iter().filter(is_leaving).filter(|seat| member_of(seat).is_none());
    let (risky, gone): (Vec<_>, Vec<_>) =
        memberless.partition(|seat| may_yet_vote(seat) && healthy < majority(voters + 1));
    clearance.have_left = gone.into_iter().map(|seat| seat.machine.clone()).collect();

    let joiner =
        seen.seats.iter().find(|seat| seat.joining_since.is_some() && !is_leaving(seat)).or(risky.first().copied());
    // A VM that its Machine has not bound yet is so new that the cloud may not list it.
    let may_be_unlisted = seen.seats.iter().any(|seat| seat.joining_since.is_some() && seat.member.is_none());
    let is_stray = |member: &&EtcdMember| match member.name.as_str() {
        "" => joiner.is_none(),
        name => !member.is_healthy && seen.vm_is_gone.contains(name) && !may_be_unlisted,
    };
    if let Some(stray) = seen.members.iter().find(is_stray) {
        return (clearance, Some(Action::Remove(stray.id, None)));
    }

    // kubeadm promotes its own learner, unless its VM went down just before.
    let is_forgotten = |seat: &&Seat| seat.intent == Intent::Stay && seen.now >= seat.launched_at + JOIN_WINDOW;
    let mut forgotten = seen.seats.iter().filter(is_forgotten).filter_map(member_of);
    if let Some(learner) = forgotten.find(|member| member.is_learner && member.is_healthy) {
        return (clearance, Some(Action::Promote(learner.id)));
    }

    // What costs the quorum nothing comes first.
    let counts = |seat: &Seat| member_of(seat).is_some_and(|member| member.is_healthy && !member.is_learner);
    let mut queue: Vec<_> = seen
        .seats
        .iter()
        .filter(|seat| seat.intent != Intent::Stay && !(is_leaving(seat) && member_of(seat).is_none()))
        .collect();
    queue.sort_by_key(|seat| (counts(seat) || seat.intent == Intent::Join, seat.intent, &seat.machine));
    let busy = seen.seats.iter().find(|seat| seat.intent == Intent::Disrupted).or(joiner);
    let ailing = seen.members.iter().find(|member| member.is_learner || !member.is_healthy);
    let any_is_served = seen.seats.iter().any(|seat| counts(seat) && seat.unserved.is_none());
    let waiting = |reason: &str, why: String| Some(Verdict::working(reason, why));
    for seat in queue {
        let obstacle = match (seat.intent, busy, ailing) {
            (Intent::Disrupted, ..) => continue,
            (Intent::Drained | Intent::Leave | Intent::Disrupt, ..) if !counts(seat) => None,
            (_, Some(other), _) => waiting(
                "WaitingForTurn",
                format!("the control plane changes one member at a time, and Machine {} is first", other.machine),
            ),
            (_, _, Some(member)) => waiting(
                "EtcdUnhealthy",
                format!("etcd member {} is not a healthy voter; repair or delete its Machine", member.name),
            ),
            (Intent::Disrupt, ..) if voters == 2 && seen.wanted > 2 => waiting(
                "WaitingForReplacement",
                "etcd cannot do without either of its two members until a third votes".into(),
            ),
            (Intent::Drained | Intent::Leave, ..) if healthy <= seen.wanted.max(1) => {
                waiting("WaitingForReplacement", "a healthy member leaves etcd only once its replacement votes".into())
            }
            // A member that the load balancers do not use can go without their noticing.
            // While they find none healthy, they may use any.
            (Intent::Drained | Intent::Leave | Intent::Disrupt, ..) if seat.unserved.is_none() || !any_is_served => {
                let mut staying = seen.seats.iter().filter(|other| counts(other) && !is_leaving(other));
                staying.find_map(|other| waiting("WaitingForLoadBalancer", other.unserved.clone()?))
            }
            _ => None,
        };
        if obstacle.is_some() {
            clearance.hold = clearance.hold.or(obstacle);
            continue;
        }
        clearance.may_go = Some(seat.machine.clone());
        let action = member_of(seat).filter(|_| seat.intent == Intent::Drained).map(|member| {
            let stays = |other: &&EtcdMember| {
                !seen.seats.iter().filter(is_leaving).any(|seat| seat.member.as_ref() == Some(&other.name))
            };
            match sound().find(stays).or(sound().find(|other| other.id != member.id)) {
                Some(heir) if member.is_leader => Action::MoveLeader { from: member.id, to: heir.id },
                _ => Action::Remove(member.id, Some(seat.machine.clone())),
            }
        });
        return (clearance, action);
    }
    let may_join =
        || waiting("WaitingForJoin", "its VM may be about to join etcd, which could not do without it then".into());
    clearance.hold = clearance.hold.or_else(|| risky.first().and_then(|_| may_join()));
    (clearance, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members are letters: upper case is healthy, `?` follows a learner and `*` the leader, and `_` has never started.
    /// Seats are a letter and an intent, `~` for one that is joining, or `!` for one that gets no traffic.
    fn outcome(members: &str, seats: &str, wanted: usize) -> String {
        let member = |word: &str| {
            let name = word[..1].to_lowercase().replace('_', "");
            let is_healthy = word.starts_with(char::is_uppercase);
            EtcdMember {
                id: u64::from(word.to_lowercase().as_bytes()[0]),
                name,
                is_healthy,
                is_learner: word.contains('?'),
                is_leader: word.contains('*'),
            }
        };
        let seat = |word: &str| {
            let intents = [
                ("drained", Intent::Drained),
                ("busy", Intent::Disrupted),
                ("leave", Intent::Leave),
                ("update", Intent::Disrupt),
                ("join", Intent::Join),
            ];
            let intent =
                intents.into_iter().find(|(name, _)| word.contains(name)).map(|(_, intent)| intent).unwrap_or_default();
            let member = (intent != Intent::Join).then(|| word[..1].to_owned());
            Seat {
                machine: word[..1].into(),
                member,
                intent,
                joining_since: word.contains('~').then_some(Timestamp::UNIX_EPOCH),
                launched_at: if word.contains("old") { Timestamp::MIN } else { Timestamp::UNIX_EPOCH },
                unserved: word.contains('!').then(String::new),
            }
        };
        let (members, seats): (Vec<_>, Vec<_>) =
            (members.split(' ').map(member).collect(), seats.split(' ').map(seat).collect());
        let seen = Observed {
            now: Timestamp::UNIX_EPOCH,
            members: &members,
            seats: &seats,
            wanted,
            vm_is_gone: &["x".into()].into(),
            removed: &BTreeSet::new(),
        };
        let letter = |id: u64| char::from(id as u8);
        match plan(&seen) {
            (_, Some(Action::Remove(id, _))) => format!("remove {}", letter(id)),
            (_, Some(Action::Promote(id))) => format!("promote {}", letter(id)),
            (_, Some(Action::MoveLeader { to, .. })) => format!("lead {}", letter(to)),
            (Clearance { have_left, .. }, _) if !have_left.is_empty() => {
                format!("left {}", Vec::from_iter(have_left).join(" "))
            }
            (Clearance { may_go: Some(machine), .. }, _) => format!("go {machine}"),
            (Clearance { hold, .. }, _) => hold.map(|hold| hold.reason).unwrap_or_default(),
        }
    }

    #[test]
    fn no_change_costs_the_quorum() {
        let cases = [
            ("A*", "a b:join c:join", 3, "go b"),
            ("A* B?", "a b~ c:join", 3, "WaitingForTurn"),
            ("A* B C?", "a b c:old", 3, "promote c"),
            ("A* B C", "a:leave b c", 3, "WaitingForReplacement"),
            ("A* B C", "a:leave b c d:join", 3, "go d"),
            ("A* B C D?", "a:leave b c d", 3, "EtcdUnhealthy"),
            ("A* B C D", "a:leave b c d", 3, "go a"),
            ("A* B C D", "a:drained b:leave c d", 3, "lead c"),
            ("A B* C D", "a:drained b c d", 3, "remove a"),
            ("B* C D", "a:drained b c d", 3, "left a"),
            ("A* B C", "a b:leave c:leave", 1, "go b"),
            ("A*", "a:drained", 0, "WaitingForReplacement"),
            // A dead member leaves before its replacement comes, and before anything else is disturbed.
            ("A* B c", "a:update b c:leave d:join", 3, "go c"),
            ("A* B c", "a b c:drained d:join", 3, "remove c"),
            ("A* B c", "a b c d:join", 3, "EtcdUnhealthy"),
            ("A* B c", "a:update b c", 3, "EtcdUnhealthy"),
            ("A* B c", "a b c:update", 3, "go c"),
            ("A* B C d e", "a b c d:drained e:drained", 5, "remove d"),
            ("A b c", "a b:drained c:drained", 3, "QuorumLost"),
            ("A* B C", "a:busy b:update c", 3, "WaitingForTurn"),
            ("A* B", "a:update b c:join", 3, "go c"),
            // The load balancers.
            ("A* B", "a:leave b!", 1, "WaitingForLoadBalancer"),
            ("A* B", "a!leave b!", 1, "WaitingForLoadBalancer"),
            ("A B*", "a:drained b!", 1, "WaitingForLoadBalancer"),
            ("A* B C", "a:update b c!", 3, "WaitingForLoadBalancer"),
            ("A* B C", "a:update b c!update", 3, "go c"),
            ("A* B C", "a b:leave c!leave", 1, "go b"),
            // Members without a Machine.
            ("A* _?", "a b:join", 3, "remove _"),
            ("A* _?", "a b~", 3, ""),
            ("A* B x", "a b", 3, "remove x"),
            ("A* B y", "a b c:join", 3, "EtcdUnhealthy"),
            ("A* B X", "a b", 3, ""),
            // A joining Machine is deleted.
            ("A*", "a b~leave", 3, "WaitingForJoin"),
            ("A* B?", "a b~drained", 3, "remove b"),
            ("A* B", "a b c~leave", 3, "left c"),
        ];
        for (members, seats, wanted, expected) in cases {
            assert_eq!(outcome(members, seats, wanted), expected, "{members} | {seats}");
        }
    }
}
