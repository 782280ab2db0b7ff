//! A cluster's security groups.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::{
    operation::create_security_group::builders::CreateSecurityGroupFluentBuilder,
    types::{IpPermission, IpRange, ResourceType, SecurityGroup, UserIdGroupPair},
};
use drover_provider::{
    Error, Result,
    firewall::{self, API_PORT, Group, Ports, Source},
};

use crate::{
    CLUSTER_TAG, Scope,
    error::tolerating,
    network::Network,
    tagging::{filter, tagged, tags},
};

/// Marks the rules that drover keeps. Others, such as those of the cloud's controller manager, are left alone.
const OURS: &str = "drover";

/// In the order in which they can be deleted: each is named only in the rules of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    ControlPlane,
    Balancer,
    Nodes,
}

pub type Groups = BTreeMap<Purpose, String>;

/// One protocol and port, from one range or group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    protocol: String,
    port: Option<i32>,
    from: String,
}

impl Opening {
    fn new(ports: Ports, from: String) -> Self {
        let (protocol, port) = match ports {
            Ports::All => ("-1", None),
            Ports::Tcp(port) => ("tcp", Some(port.into())),
            Ports::Udp(port) => ("udp", Some(port.into())),
        };
        Self { protocol: protocol.into(), port, from }
    }

    /// The group's openings, each with whether it is drover's.
    fn all_in(group: &SecurityGroup) -> BTreeMap<Self, bool> {
        let of_rule = |rule: &IpPermission| {
            let ranges = rule.ip_ranges().iter().map(|range| (range.cidr_ip(), range.description()));
            let sources =
                ranges.chain(rule.user_id_group_pairs().iter().map(|pair| (pair.group_id(), pair.description())));
            let opening = |from: Option<&str>| Self {
                protocol: rule.ip_protocol().unwrap_or_default().into(),
                port: rule.from_port.filter(|port| *port > 0),
                from: from.unwrap_or_default().into(),
            };
            sources.map(|(from, description)| (opening(from), description == Some(OURS))).collect::<Vec<_>>()
        };
        group.ip_permissions().iter().flat_map(of_rule).collect()
    }

    fn permission(&self) -> IpPermission {
        let rule = IpPermission::builder().ip_protocol(&self.protocol).set_from_port(self.port).set_to_port(self.port);
        if self.from.starts_with("sg-") {
            rule.user_id_group_pairs(UserIdGroupPair::builder().group_id(&self.from).description(OURS).build()).build()
        } else {
            rule.ip_ranges(IpRange::builder().cidr_ip(&self.from).description(OURS).build()).build()
        }
    }
}

impl Scope<'_> {
    fn group_name(&self, purpose: Purpose) -> String {
        format!("drover-{}-{purpose:?}", self.cluster.id).to_lowercase()
    }

    pub async fn existing_groups(&self) -> Result<BTreeMap<Purpose, SecurityGroup>> {
        let ours = self
            .account
            .ec2
            .describe_security_groups()
            .filters(filter(&format!("tag:{CLUSTER_TAG}"), [&self.cluster.id]));
        let found = self.account.reads.call(ours.send()).await?.security_groups.unwrap_or_default();
        let purpose = |group: &SecurityGroup| {
            [Purpose::ControlPlane, Purpose::Balancer, Purpose::Nodes]
                .into_iter()
                .find(|purpose| group.group_name() == Some(&self.group_name(*purpose)))
        };
        Ok(found.into_iter().filter_map(|group| Some((purpose(&group)?, group))).collect())
    }

    pub fn create_group(&self, purpose: Purpose, network: &Network) -> CreateSecurityGroupFluentBuilder {
        let name = self.group_name(purpose);
        let about = format!("{purpose:?} of the drover cluster {}", self.cluster.name);
        // The cloud's controller manager wants its tag on exactly one of a VM's groups.
        let own = tagged(ResourceType::SecurityGroup, tags(self.own_tags(name.clone(), purpose == Purpose::Nodes)));
        let create = self.account.ec2.create_security_group();
        create.group_name(name).description(about).vpc_id(&network.vpc).tag_specifications(own)
    }

    pub async fn ensure_groups(&self, network: &Network) -> Result<Groups> {
        let (account, spec, existing) = (self.account, &self.cluster.spec, self.existing_groups().await?);
        let needed = [
            (Purpose::Nodes, true),
            (Purpose::ControlPlane, spec.existing.is_none()),
            (Purpose::Balancer, !firewall::balancers(spec).is_empty()),
        ];
        let mut groups = Groups::new();
        for (purpose, _) in needed.into_iter().filter(|(_, needed)| *needed) {
            let id = match existing.get(&purpose) {
                Some(group) => group.group_id.clone(),
                None => {
                    let create = self.create_group(purpose, network);
                    account
                        .writes
                        .call(async { tolerating(&["InvalidGroup.Duplicate"], create.send().await) })
                        .await?
                        .and_then(|made| made.group_id)
                }
            };
            groups.insert(purpose, id.ok_or_else(|| Error::unavailable("a new security group is not listed yet"))?);
        }
        for (purpose, wanted) in self.openings(&groups) {
            let (has, id) = (existing.get(&purpose).map(Opening::all_in).unwrap_or_default(), &groups[&purpose]);
            let missing: Vec<_> =
                wanted.iter().filter(|opening| !has.contains_key(opening)).map(Opening::permission).collect();
            let stale: Vec<_> = has
                .iter()
                .filter(|(opening, ours)| **ours && !wanted.contains(opening))
                .map(|(opening, _)| opening.permission())
                .collect();
            if !missing.is_empty() {
                let authorize =
                    account.ec2.authorize_security_group_ingress().group_id(id).set_ip_permissions(Some(missing));
                let done = account
                    .writes
                    .call(async { tolerating(&["InvalidPermission.Duplicate"], authorize.send().await) })
                    .await?;
                done.ok_or_else(|| Error::unavailable("a new firewall rule is not listed yet"))?;
            }
            if !stale.is_empty() {
                let revoke = account.ec2.revoke_security_group_ingress().group_id(id).set_ip_permissions(Some(stale));
                account.writes.call(async { tolerating(&["InvalidPermission.NotFound"], revoke.send().await) }).await?;
            }
        }
        Ok(groups)
    }

    fn openings(&self, groups: &Groups) -> BTreeMap<Purpose, BTreeSet<Opening>> {
        let purpose = |group| if group == Group::Nodes { Purpose::Nodes } else { Purpose::ControlPlane };
        let mut openings: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        let mut open = |to, ports, from: &dyn ToString| {
            openings.entry(to).or_default().extend([Opening::new(ports, from.to_string())])
        };
        let balancer = groups.get(&Purpose::Balancer);
        for rule in firewall::rules(&self.cluster.spec) {
            for &ports in &rule.ports {
                match &rule.from {
                    Source::Group(group) => open(purpose(rule.to), ports, &groups[&purpose(*group)]),
                    // Clients meet the balancer, which the VMs then see in their place.
                    Source::Ranges(ranges) => {
                        let to = if rule.to == Group::ControlPlane && balancer.is_some() {
                            Purpose::Balancer
                        } else {
                            purpose(rule.to)
                        };
                        ranges.iter().for_each(|range| open(to, ports, range));
                    }
                }
            }
        }
        if let Some(balancer) = balancer {
            open(Purpose::Balancer, Ports::Tcp(API_PORT), &groups[&Purpose::Nodes]);
            open(Purpose::ControlPlane, Ports::Tcp(API_PORT), balancer);
        }
        openings
    }

    /// Fails, as `Unavailable`, for as long as a VM or a balancer that is going still has one.
    pub async fn delete_groups(&self) -> Result<()> {
        for group in self.existing_groups().await?.into_values() {
            let delete = self.account.ec2.delete_security_group().set_group_id(group.group_id);
            self.account.writes.call(async { tolerating(&["InvalidGroup.NotFound"], delete.send().await) }).await?;
        }
        Ok(())
    }
}
