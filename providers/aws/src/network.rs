//! Finds a cluster's subnets. drover makes none.

use std::collections::BTreeMap;

use drover_provider::{Error, Result};

use crate::{Scope, tagging::filter};

#[derive(Clone)]
pub struct Network {
    pub vpc: String,
    /// By zone.
    pub subnets: BTreeMap<String, Vec<String>>,
}

impl Scope<'_> {
    pub async fn find_network(&self) -> Result<Network> {
        let (named, region) = (&self.settings.subnets, &self.settings.region);
        let wanted = if named.is_empty() { filter("default-for-az", ["true"]) } else { filter("subnet-id", named) };
        let found = self
            .account
            .reads
            .call(self.account.ec2.describe_subnets().filters(wanted).send())
            .await?
            .subnets
            .unwrap_or_default();
        if let Some(missing) = named.iter().find(|id| !found.iter().any(|subnet| subnet.subnet_id() == Some(id))) {
            return Err(Error::invalid(format!(
                "provider.aws.subnets: {region} has no subnet {missing}; name one that exists"
            )));
        }
        let vpc = found.first().and_then(|subnet| subnet.vpc_id.clone());
        let vpc = vpc.ok_or_else(|| {
            Error::invalid(format!("{region} has no default VPC; name subnets in provider.aws.subnets"))
        })?;
        let mut subnets: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for subnet in found {
            let id = subnet.subnet_id.unwrap_or_default();
            if subnet.vpc_id.as_ref() != Some(&vpc) {
                return Err(Error::invalid(format!(
                    "provider.aws.subnets: {id} is not in {vpc} with the others; name subnets of one VPC"
                )));
            }
            subnets.entry(subnet.availability_zone.unwrap_or_default()).or_default().push(id);
        }
        // A repeated launch must choose the same one.
        subnets.values_mut().for_each(|ids| ids.sort());
        Ok(Network { vpc, subnets })
    }
}
