//! Launches a batch of VMs in one call.

use std::{collections::BTreeMap, io::Write, sync::Arc};

use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::types::{
    BlockDeviceMapping, EbsBlockDevice, HostnameType, HttpTokensState, IamInstanceProfileSpecification,
    InstanceMarketOptionsRequest, InstanceMetadataOptionsRequest, InstanceNetworkInterfaceSpecification, InstanceType,
    MarketType, PrivateDnsNameOptionsRequest, ResourceType, VolumeType,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use drover_api::{ErrorCode, Role};
use drover_provider::{Error, LaunchRequest, Result, UserData, Vm};
use flate2::{Compression, write::GzEncoder};

use crate::{
    LAUNCH_TAG, Scope,
    error::tolerating,
    groups::Purpose,
    tagging::{filter, tagged, tags},
};

const MOST_USER_DATA: usize = 16 * 1024;
const DISK_GIB: i32 = 40;

impl Scope<'_> {
    /// All that is sent follows from `request` and from what cannot change, since EC2 refuses a repeat that differs.
    pub async fn launch(&self, request: &LaunchRequest) -> Result<Vec<Vm>> {
        if request.vm.gce.is_some() {
            return Err(Error::invalid("vm.gce: the cluster is on aws; remove it"));
        }
        let (own, user_data) = (request.vm.aws.clone().unwrap_or_default(), compress(&request.user_data)?);
        let (device, least_gib) = self.root_of(&request.image_id).await?;
        let disk = (EbsBlockDevice::builder().volume_size(request.vm.disk_gib.unwrap_or(DISK_GIB.max(least_gib))))
            .volume_type(VolumeType::Gp3)
            .encrypted(true)
            .set_kms_key_id(own.kms_key_id)
            .delete_on_termination(true);
        let metadata = InstanceMetadataOptionsRequest::builder()
            .http_tokens(HttpTokensState::Required)
            .http_put_response_hop_limit(own.metadata_hop_limit.unwrap_or(1));
        let mut all_tags: BTreeMap<_, _> = self.own_tags(self.vm_name(), true).into_iter().collect();
        all_tags.extend(request.vm.tags.clone().into_iter().chain([(LAUNCH_TAG.into(), request.id.clone())]));
        let kinds = [ResourceType::Instance, ResourceType::Volume, ResourceType::NetworkInterface];

        let run = (self.account.ec2.run_instances().client_token(&request.id).image_id(&request.image_id))
            .instance_type(InstanceType::from(request.placement.vm_type.as_deref().unwrap_or_default()))
            .min_count(1)
            .max_count(request.count.try_into().map_err(Error::invalid)?)
            .user_data(user_data)
            .network_interfaces(self.interface(request).await?)
            .block_device_mappings(BlockDeviceMapping::builder().device_name(device).ebs(disk.build()).build())
            .metadata_options(metadata.build())
            // The cloud's controller manager expects a Node to be named as its host is.
            .private_dns_name_options(
                PrivateDnsNameOptionsRequest::builder().hostname_type(HostnameType::ResourceName).build(),
            )
            .set_key_name(own.key_name)
            .set_iam_instance_profile(
                own.instance_profile.map(|name| IamInstanceProfileSpecification::builder().name(name).build()),
            )
            .set_instance_market_options(
                request
                    .placement
                    .spot
                    .then(|| InstanceMarketOptionsRequest::builder().market_type(MarketType::Spot).build()),
            )
            .set_tag_specifications(Some(kinds.map(|kind| tagged(kind, tags(all_tags.clone()))).into()));
        let mut is_refused = false;
        let send = async {
            let answer = run.send().await;
            is_refused = answer.as_ref().is_err_and(|error| {
                let status = error.raw_response().map(|response| response.status().as_u16());
                is_refusal(status, error.code(), error.message(), &self.settings.security_groups)
            });
            tolerating(&["IdempotentInstanceTerminated"], answer)
        };
        let answer = self.account.launches.call(send).await;
        let refused = |error: Error| {
            if is_refused && error.code == ErrorCode::Unavailable { Error::invalid(error.message) } else { error }
        };
        match answer.map_err(refused)? {
            Some(made) => made
                .instances()
                .iter()
                .map(|instance| Ok(Vm { launch: request.id.clone(), ..self.whole_vm(instance)? }))
                .collect(),
            None => {
                let left = self.list(Some(filter(&format!("tag:{LAUNCH_TAG}"), [&request.id]))).await?;
                Some(left)
                    .filter(|left| !left.is_empty())
                    .ok_or_else(|| Error::new(ErrorCode::NoCapacity, "the launch's VMs have all ended"))
            }
        }
    }

    /// The tag `Name`, unless the user gives one.
    pub fn vm_name(&self) -> String {
        format!("drover-{}", self.cluster.name)
    }

    async fn interface(&self, request: &LaunchRequest) -> Result<InstanceNetworkInterfaceSpecification> {
        let known = self.account.placements.lock().get(&self.cluster.id).cloned();
        let placement = match known {
            Some(known) => known,
            None => {
                let network = self.find_network().await?;
                let found = Arc::new((network.clone(), self.ensure_groups(&network).await?));
                self.account.placements.lock().entry(self.cluster.id.clone()).or_insert(found).clone()
            }
        };
        let (network, groups) = placement.as_ref();
        let zone = request.placement.zone.as_ref().or(network.subnets.keys().next()).cloned().unwrap_or_default();
        let Some(subnets) = network.subnets.get(&zone) else {
            let zones: Vec<_> = network.subnets.keys().map(String::as_str).collect();
            return Err(Error::invalid(format!(
                "failureDomain: the cluster has no subnet in {zone}; use one of {}",
                zones.join(", ")
            )));
        };
        let subnet = &subnets[request.id.bytes().map(usize::from).sum::<usize>() % subnets.len()];
        let ours = groups.iter().filter(|(purpose, _)| {
            **purpose == Purpose::Nodes || (**purpose == Purpose::ControlPlane && request.role == Role::ControlPlane)
        });
        let interface = (InstanceNetworkInterfaceSpecification::builder().device_index(0).subnet_id(subnet))
            .set_groups(Some(ours.map(|(_, id)| id).chain(&self.settings.security_groups).cloned().collect()))
            .associate_public_ip_address(self.settings.public_addresses.unwrap_or(self.settings.subnets.is_empty()))
            .delete_on_termination(true);
        Ok(interface.build())
    }
}

/// Whether EC2 will always refuse a launch, even if its code is not known here. Sending it for ever would block deletion.
fn is_refusal(status: Option<u16>, code: Option<&str>, message: Option<&str>, users_groups: &[String]) -> bool {
    match code {
        None | Some("IdempotentParameterMismatch") => false,
        // drover's own groups may have been made a moment ago.
        Some("InvalidGroup.NotFound") => users_groups.iter().any(|id| message.unwrap_or_default().contains(id)),
        Some(_) => matches!(status, Some(400 | 403)),
    }
}

/// cloud-init unpacks it. The SDK does not encode it.
fn compress(user_data: &UserData) -> Result<String> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    let packed = encoder.write_all(user_data.0.as_bytes()).and_then(|()| encoder.finish()).map_err(Error::invalid)?;
    if packed.len() > MOST_USER_DATA {
        let size = packed.len();
        return Err(Error::invalid(format!(
            "bootstrap: the user data has {size} bytes compressed, and EC2 takes {MOST_USER_DATA}; fetch large files in a command"
        )));
    }
    Ok(STANDARD.encode(packed))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_launch_that_ec2_will_always_refuse_is_not_left_in_doubt() {
        let refuses =
            |status, code, message| super::is_refusal(Some(status), Some(code), Some(message), &["sg-1".into()]);
        assert!(
            refuses(400, "TagPolicyViolation", "") && refuses(400, "InvalidGroup.NotFound", "'sg-1' does not exist")
        );
        assert!(!refuses(400, "InvalidGroup.NotFound", "'sg-2' does not exist"));
        assert!(!refuses(400, "IdempotentParameterMismatch", "") && !refuses(500, "InternalError", ""));
    }
}
