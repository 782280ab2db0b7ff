//! Finds a cluster's subnets. drover makes none.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::Filter;
use drover_api::{Access, ErrorCode};
use drover_provider::{Error, Result, firewall::balancers};

use crate::{Scope, tagging::filter};

#[derive(Clone)]
pub struct Subnet {
    pub id: String,
    pub vpc: String,
    pub zone: String,
    pub free_addresses: i32,
}

/// Where a cluster's VMs can go.
#[derive(Clone)]
pub struct Network {
    pub vpc: String,
    /// By zone, and then in the order of their ids, since a repeated launch must choose the same one.
    pub subnets: BTreeMap<String, Vec<Subnet>>,
    /// The zones for Machines that name none. The internal load balancer has a subnet in each.
    pub zones: Vec<String>,
}

impl Network {
    fn new(region: &str, mut found: Vec<Subnet>) -> Result<Self> {
        found.sort_by(|a, b| a.id.cmp(&b.id));
        let no_default =
            || Error::invalid(format!("{region} has no default VPC; name subnets in provider.aws.subnets"));
        let vpc = found.first().ok_or_else(no_default)?.vpc.clone();
        check_vpc("provider.aws.subnets", &found, &vpc)?;
        let mut subnets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for subnet in found {
            subnets.entry(subnet.zone.clone()).or_default().push(subnet);
        }
        // A Local Zone, such as us-west-2-lax-1a, has few types, and cannot share a load balancer with ordinary zones.
        let is_ordinary = |zone: &String| zone.strip_prefix(region).is_some_and(|letter| letter.len() == 1);
        let (ordinary, local): (Vec<_>, _) = subnets.keys().cloned().partition(is_ordinary);
        let zones = if ordinary.is_empty() { local } else { ordinary };
        Ok(Self { vpc, subnets, zones })
    }

    pub fn subnets_in(&self, zone: &str) -> Result<&[Subnet]> {
        self.subnets.get(zone).map(Vec::as_slice).ok_or_else(|| {
            let zones = self.subnets.keys().cloned().collect::<Vec<_>>().join(", ");
            Error::invalid(format!("failureDomain: the cluster has no subnet in {zone}; use one of {zones}"))
        })
    }
}

fn check_vpc(field: &str, subnets: &[Subnet], vpc: &str) -> Result<()> {
    match subnets.iter().find(|subnet| subnet.vpc != vpc) {
        Some(Subnet { id, .. }) => {
            Err(Error::invalid(format!("{field}: {id} is not in {vpc} with the others; name subnets of one VPC")))
        }
        None => Ok(()),
    }
}

impl Scope<'_> {
    async fn subnets(&self, wanted: Filter) -> Result<Vec<Subnet>> {
        let found = self.account.reads.call(self.account.ec2.describe_subnets().filters(wanted).send()).await?;
        let subnets = found.subnets.into_iter().flatten().map(|subnet| Subnet {
            id: subnet.subnet_id.unwrap_or_default(),
            vpc: subnet.vpc_id.unwrap_or_default(),
            zone: subnet.availability_zone.unwrap_or_default(),
            free_addresses: subnet.available_ip_address_count.unwrap_or(i32::MAX),
        });
        Ok(subnets.collect())
    }

    async fn named_subnets(&self, field: &str, ids: &[String]) -> Result<Vec<Subnet>> {
        let found = self.subnets(filter("subnet-id", ids)).await?;
        let missing: Vec<_> = ids.iter().filter(|id| !found.iter().any(|subnet| subnet.id == **id)).cloned().collect();
        if missing.is_empty() {
            return Ok(found);
        }
        let (region, missing) = (&self.settings.region, missing.join(" or "));
        Err(Error::invalid(format!("{field}: {region} has no subnet {missing}; name one that exists")))
    }

    pub async fn find_network(&self) -> Result<Network> {
        let found = match &self.settings.subnets[..] {
            [] => self.subnets(filter("default-for-az", ["true"])).await?,
            named => self.named_subnets("provider.aws.subnets", named).await?,
        };
        Network::new(&self.settings.region, found)
    }

    /// The subnets of one load balancer, which takes one a zone.
    pub async fn balancer_subnets(&self, access: Access, network: &Network) -> Result<Vec<Subnet>> {
        const FIELD: &str = "provider.aws.loadBalancerSubnets";
        let named = &self.settings.load_balancer_subnets;
        if access == Access::Internal || named.is_empty() {
            let roomiest = |zone| network.subnets[zone].iter().max_by_key(|subnet| subnet.free_addresses).cloned();
            return Ok(network.zones.iter().filter_map(roomiest).collect());
        }
        let mut subnets = self.named_subnets(FIELD, named).await?;
        check_vpc(FIELD, &subnets, &network.vpc)?;
        subnets.sort_by(|a, b| a.zone.cmp(&b.zone));
        if let Some([first, second]) = subnets.windows(2).find(|pair| pair[0].zone == pair[1].zone) {
            return Err(Error::invalid(format!(
                "{FIELD}: {} and {} are both in {}; name one subnet a zone",
                first.id, second.id, first.zone
            )));
        }
        Ok(subnets)
    }

    /// Fails if a load balancer would send no traffic to a control plane VM in this zone. The error is
    /// `NoCapacity`, so that the launch moves on to the next zone.
    pub async fn check_balanced(&self, zone: &str, network: &Network) -> Result<()> {
        for &access in balancers(&self.cluster.spec) {
            let subnets = self.balancer_subnets(access, network).await?;
            check_covers(access, &subnets, zone).map_err(|error| Error { code: ErrorCode::NoCapacity, ..error })?;
        }
        Ok(())
    }
}

/// A load balancer leaves targets unused in a zone where it has no subnet, even with cross-zone balancing.
pub fn check_covers(access: Access, subnets: &[Subnet], zone: &str) -> Result<()> {
    if subnets.iter().any(|subnet| subnet.zone == zone) {
        return Ok(());
    }
    Err(Error::invalid(match access {
        Access::Public => format!(
            "provider.aws.loadBalancerSubnets: none is in {zone}, so the public load balancer would not reach a \
             control plane VM there; name a public subnet in that zone, or keep the control plane out of it"
        ),
        Access::Internal => {
            format!("failureDomain: the load balancers do not reach {zone}; keep the control plane in ordinary zones")
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_zone_is_used_only_by_name_or_when_there_is_no_other() {
        let subnet =
            |zone: &&str| Subnet { id: zone.to_string(), vpc: "v".into(), zone: zone.to_string(), free_addresses: 9 };
        let network = |zones: &[&str]| Network::new("us-west-2", zones.iter().map(subnet).collect()).unwrap();
        let mixed = network(&["us-west-2b", "us-west-2-lax-1a", "us-west-2a"]);
        assert_eq!(mixed.zones, ["us-west-2a", "us-west-2b"]);
        assert!(mixed.subnets_in("us-west-2-lax-1a").is_ok());
        assert_eq!(network(&["us-west-2-lax-1a"]).zones, ["us-west-2-lax-1a"]);
    }
}
