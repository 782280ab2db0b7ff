//! A cloud that lists new VMs late, ends them slowly, and may launch fewer than it was asked for.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use drover_api::{Cluster, ErrorCode, Image, SignedDuration, Version};
use drover_provider::{
    Architecture, ClusterRef, Connector, Endpoint, Error, Infrastructure, LaunchRequest, Offer, Provider, Result,
    SecretData, TagChange, Vm, VmState,
};

use super::{
    World,
    network::{self, Loss, Side},
    outside::{after, happens, now, seconds},
};
use crate::launch::{Frozen, Member};

/// An image whose VMs never join, and one that does not exist.
pub const BAD: &str = "bad";
pub const MISSING: &str = "missing";

#[derive(Default)]
pub struct Cloud {
    /// Every VM ever launched, by its name, which is its Node's too.
    pub hosts: BTreeMap<String, Host>,
    pub calls: Vec<(&'static str, drover_api::Timestamp)>,
    pub invisible_for: SignedDuration,
    pub without_capacity: Vec<&'static str>,
    pub partial_launches: f64,
    pub refuses: Option<ErrorCode>,
    /// The name of a VM that may not be terminated.
    pub protected: Option<String>,
    /// The infrastructure never gets ready.
    pub is_slow: bool,
    pub boot_seconds: (f64, f64),
}

pub struct Host {
    pub vm: Vm,
    pub launch: Arc<Frozen>,
    /// The Machine that it was launched for.
    pub member: Member,
    pub version: Version,
    pub boots: u32,
    pub ailment: Option<Ailment>,
    pub was_harmed: bool,
    pub is_restarting: bool,
    pub has_joined: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ailment {
    /// Until a reboot.
    Hung,
    Broken,
    Vanished,
}

impl Host {
    pub fn is_up(&self) -> bool {
        self.vm.state == VmState::Running && self.ailment.is_none() && !self.is_restarting
    }
}

pub fn host_name(provider_id: &str) -> &str {
    provider_id.trim_start_matches("sim://")
}

impl Cloud {
    pub fn running(&self) -> impl Iterator<Item = (&String, &Host)> {
        self.hosts.iter().filter(|(_, host)| host.vm.state != VmState::Terminated)
    }

    fn visible(&self, wanted: impl Fn(&Vm) -> bool) -> Vec<Vm> {
        let vms = self.hosts.values().map(|host| &host.vm);
        vms.filter(|vm| wanted(vm) && now() >= vm.launched_at + self.invisible_for).cloned().collect()
    }

    fn names(&self, ids: &[String]) -> Vec<String> {
        self.visible(|vm| ids.contains(&vm.provider_id)).iter().map(|vm| host_name(&vm.provider_id).into()).collect()
    }
}

impl World {
    fn launch(&mut self, request: &LaunchRequest) -> Result<Vec<Vm>> {
        let made = |world: &Self| {
            let vms = world.cloud.hosts.values().map(|host| host.vm.clone());
            Vec::from_iter(vms.filter(|vm| vm.launch == request.id))
        };
        let vm_type = request.placement.vm_type.clone().unwrap();
        if !made(self).is_empty() {
            return Ok(made(self));
        } else if request.image_id == MISSING {
            return Err(Error::new(ErrorCode::InvalidImage, format!("no such image; request {}", now())));
        } else if self.cloud.without_capacity.contains(&vm_type.as_str()) {
            return Err(Error::new(ErrorCode::NoCapacity, format!("no capacity; request {}", now())));
        }
        let launch = self.judge_launch(request);
        let count = if happens(self.cloud.partial_launches) { 1 } else { request.count };
        for member in &launch.members[..count] {
            let name = format!("vm-{:03}", self.cloud.hosts.len());
            self.judge_new_vm(member);
            self.wrote(format_args!("launch {name} for {}", member.name));
            let vm = Vm {
                provider_id: format!("sim://{name}"),
                state: VmState::Running,
                launch: request.id.clone(),
                vm_type: vm_type.clone(),
                zone: request.placement.zone.clone(),
                image_id: request.image_id.clone(),
                launched_at: now(),
                tags: request.vm.tags.clone(),
                state_reason: None,
            };
            let (launch, member, version) = (launch.clone(), member.clone(), request.version);
            let (ailment, was_harmed, is_restarting, has_joined) = Default::default();
            let host = Host { vm, launch, member, version, boots: 1, ailment, was_harmed, is_restarting, has_joined };
            self.cloud.hosts.insert(name.clone(), host);
            after(seconds(self.cloud.boot_seconds.0, self.cloud.boot_seconds.1), move |world| world.boot(name));
        }
        Ok(made(self))
    }

    fn terminate(&mut self, ids: &[String]) -> Result<Vec<Vm>> {
        let mut refusal = None;
        for name in self.cloud.names(ids) {
            if self.cloud.protected.as_ref() == Some(&name) {
                refusal = Some(Error::unauthorized(format!("{name} is protected")));
            } else if self.host(&name).vm.state == VmState::Running {
                self.wrote(format_args!("terminate {name}"));
                self.judge_termination(&name);
                self.change(&name, |host| host.vm.state = VmState::Terminating);
                if self.is_instant {
                    self.host(&name).vm.state = VmState::Terminated;
                }
                after(seconds(0.0, 40.0), move |world| world.host(&name).vm.state = VmState::Terminated);
            }
        }
        refusal.map_or_else(|| Ok(self.cloud.visible(|vm| ids.contains(&vm.provider_id))), Err)
    }

    fn reboot(&mut self, ids: &[String]) -> Vec<Vm> {
        for name in self.cloud.names(ids) {
            self.wrote(format_args!("reboot {name}"));
            self.judge_restart(&name);
            self.change(&name, |host| host.is_restarting = true);
            after(seconds(10.0, 60.0), move |world| {
                world.change(&name, |host| {
                    (host.is_restarting, host.boots) = (false, host.boots + 1);
                    host.ailment.take_if(|ailment| *ailment == Ailment::Hung);
                });
            });
        }
        self.cloud.visible(|vm| ids.contains(&vm.provider_id))
    }
}

pub struct Api;

async fn call<T: 'static>(name: &'static str, act: impl FnOnce(&mut World) -> Result<T> + 'static) -> Result<T> {
    after(Default::default(), move |world| world.cloud.calls.push((name, now())));
    let act =
        |world: &mut World| world.cloud.refuses.map_or_else(|| act(world), |code| Err(Error::new(code, "refused")));
    network::call(Side::Cloud, act).await.map_err(|loss| match loss {
        Loss::Throttled => Error::new(ErrorCode::Throttled, "slow down"),
        Loss::Unanswered => Error::unavailable("no answer"),
    })?
}

#[async_trait]
impl Connector for Api {
    async fn connect(&self, _: &Cluster, _: &SecretData) -> Result<Arc<dyn Provider>> {
        Ok(Arc::new(Self))
    }
}

#[async_trait]
impl Provider for Api {
    fn listing_lag(&self) -> SignedDuration {
        SignedDuration::from_mins(5)
    }

    async fn ensure_infrastructure(&self, _: &ClusterRef) -> Result<Infrastructure> {
        let endpoint = Some(Endpoint { for_nodes: "api.invalid:6443".into(), for_clients: "api.invalid:6443".into() });
        let made = Infrastructure { endpoint, ..Infrastructure::default() };
        call("ensure", |world| if world.cloud.is_slow { Err(Error::unavailable("not ready")) } else { Ok(made) }).await
    }

    async fn delete_infrastructure(&self, _: &ClusterRef) -> Result<()> {
        call("delete", |_| Ok(())).await
    }

    async fn offer(&self, _: &ClusterRef, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer> {
        let image_id =
            image.and_then(|image| image.id.clone().or(image.name.clone())).unwrap_or_else(|| "stock".into());
        let vm_type = vm_type.unwrap_or("standard").into();
        call("offer", |_| Ok(Offer { vm_type, architecture: Architecture::Amd64, image_id, size: Default::default() }))
            .await
    }

    async fn launch(&self, _: &ClusterRef, request: &LaunchRequest) -> Result<Vec<Vm>> {
        let request = request.clone();
        call("launch", move |world| world.launch(&request)).await
    }

    async fn describe(&self, _: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>> {
        let ids = ids.to_vec();
        call("describe", move |world| Ok(world.cloud.visible(|vm| ids.contains(&vm.provider_id)))).await
    }

    async fn list(&self, _: &ClusterRef, launch: Option<&str>) -> Result<Vec<Vm>> {
        let launch = launch.map(String::from);
        call("list", move |world| Ok(world.cloud.visible(|vm| launch.as_ref().is_none_or(|id| vm.launch == *id)))).await
    }

    async fn retag(&self, _: &ClusterRef, ids: &[String], change: &TagChange) -> Result<()> {
        let (ids, change) = (ids.to_vec(), change.clone());
        let retag = move |world: &mut World| {
            let names = world.cloud.names(&ids);
            names.iter().for_each(|name| change.apply(&mut world.host(name).vm.tags));
            world.wrote(format_args!("retag {names:?}"));
            if names.len() == ids.len() { Ok(()) } else { Err(Error::unavailable("not listed yet")) }
        };
        call("retag", retag).await
    }

    async fn reboot(&self, _: &ClusterRef, ids: &[String]) -> Result<()> {
        let ids = ids.to_vec();
        call("reboot", move |world| Ok(world.reboot(&ids))).await.map(drop)
    }

    async fn console(&self, _: &ClusterRef, _: &str) -> Result<String> {
        call("console", |_| Ok("booting".into())).await
    }

    async fn terminate(&self, _: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>> {
        let ids = ids.to_vec();
        call("terminate", move |world| world.terminate(&ids)).await
    }
}
