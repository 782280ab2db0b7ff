//! Finds a cluster's subnetwork and zones. drover makes no network.

use drover_provider::{Error, Result};

use crate::{Scope, project::last_part};

pub struct Network {
    pub network: String,
    pub subnetwork: String,
}

impl Scope<'_> {
    pub fn network_project(&self) -> &str {
        self.settings.network_project.as_ref().unwrap_or(&self.settings.project)
    }

    fn subnetwork_name(&self) -> &str {
        self.settings.subnetwork.as_deref().unwrap_or("default")
    }

    pub fn subnetwork(&self) -> String {
        format!(
            "projects/{}/regions/{}/subnetworks/{}",
            self.network_project(),
            self.settings.region,
            self.subnetwork_name()
        )
    }

    pub async fn network(&self) -> Result<Network> {
        let get = self
            .api
            .subnetworks
            .get()
            .set_project(self.network_project())
            .set_region(&self.settings.region)
            .set_subnetwork(self.subnetwork_name());
        let found = self.api.call_unless(404, get.send()).await?.and_then(|subnetwork| subnetwork.network);
        let missing = || {
            Error::invalid(format!(
                "there is no {}; name one that exists in provider.gce.subnetwork",
                self.subnetwork()
            ))
        };
        Ok(Network { network: found.ok_or_else(missing)?, subnetwork: self.subnetwork() })
    }

    pub async fn zones(&self, afresh: bool) -> Result<Vec<String>> {
        let region = &self.settings.region;
        if let Some(known) = self.api.zones.lock().get(region).filter(|_| !afresh) {
            return Ok(known.clone());
        }
        let found =
            self.api.call(self.api.regions.get().set_project(&self.settings.project).set_region(region).send()).await?;
        let mut zones: Vec<_> = found.zones.iter().map(|url| last_part(url).to_owned()).collect();
        zones.sort();
        self.api.zones.lock().insert(region.clone(), zones.clone());
        Ok(zones)
    }
}
