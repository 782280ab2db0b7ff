//! Instance types and images.

use aws_sdk_ec2::types::{ArchitectureType, Filter, InstanceType};
use drover_api::{ErrorCode, Image};
use drover_provider::{Architecture, Error, Offer, Result, Size};

use crate::{Scope, tagging::filter};

const DEFAULT_TYPE: &str = "m6i.large";

impl Scope<'_> {
    pub async fn offer(&self, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer> {
        let vm_type = vm_type.unwrap_or(DEFAULT_TYPE);
        let describe = self.account.ec2.describe_instance_types().instance_types(InstanceType::from(vm_type));
        let found = self.account.reads.call(describe.send()).await?.instance_types.and_then(|mut found| found.pop());
        let info = found.ok_or_else(|| {
            Error::invalid(format!("vm.types: {} has no type {vm_type}; name one that it has", self.settings.region))
        })?;
        let is_arm = info
            .processor_info()
            .is_some_and(|processor| processor.supported_architectures().contains(&ArchitectureType::Arm64));
        let architecture = if is_arm { Architecture::Arm64 } else { Architecture::Amd64 };
        let gpus =
            info.gpu_info().into_iter().flat_map(|all| all.gpus()).filter(|gpu| gpu.manufacturer() == Some("NVIDIA"));
        let size = Size {
            cpus: info.v_cpu_info().and_then(|cpus| cpus.default_v_cpus).unwrap_or_default().into(),
            memory_mib: info.memory_info().and_then(|memory| memory.size_in_mib).unwrap_or_default(),
            gpus: gpus.filter_map(|gpu| gpu.count).map(i64::from).sum(),
        };
        Ok(Offer { size, vm_type: vm_type.into(), architecture, image_id: self.resolve(image, architecture).await? })
    }

    async fn resolve(&self, image: Option<&Image>, architecture: Architecture) -> Result<String> {
        let stock = format!("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{architecture}-server-*");
        let (name, owner) = match image {
            Some(Image { id: Some(id), .. }) => return Ok(id.clone()),
            Some(Image { name: Some(name), owner: Some(owner), .. }) => (name.as_str(), owner.as_str()),
            // Anyone can publish an image under any name.
            Some(_) => {
                return Err(Error::new(
                    ErrorCode::InvalidImage,
                    "vm.image: a name needs an owner on aws; give an account's id, or self",
                ));
            }
            None => (stock.as_str(), canonical(&self.settings.region)),
        };
        let built_for = if architecture == Architecture::Arm64 { "arm64" } else { "x86_64" };
        let filters = vec![filter("name", [name]), filter("architecture", [built_for]), filter("state", ["available"])];
        let missing = format!("vm.image: owner {owner} has no {built_for} image named {name}");
        self.newest(Some(owner), filters, missing).await
    }

    /// The image's root device, and the least size of that in GiB.
    pub async fn root_of(&self, image: &str) -> Result<(String, i32)> {
        if !self.account.roots.lock().contains_key(image) {
            self.newest(None, vec![filter("image-id", [image])], format!("vm.image: there is no image {image}"))
                .await?;
        }
        let root = self.account.roots.lock().get(image).cloned();
        root.ok_or_else(|| Error::new(ErrorCode::InvalidImage, format!("vm.image: {image} is not the id of one image")))
    }

    async fn newest(&self, owner: Option<&str>, filters: Vec<Filter>, missing: String) -> Result<String> {
        // A pinned image must still launch once its owner has deprecated it.
        let describe = self
            .account
            .ec2
            .describe_images()
            .set_owners(owner.map(|owner| vec![owner.into()]))
            .include_deprecated(owner.is_none());
        let images =
            self.account.reads.call(describe.set_filters(Some(filters)).send()).await?.images.unwrap_or_default();
        let image = images.into_iter().max_by(|a, b| (&a.creation_date, &a.name).cmp(&(&b.creation_date, &b.name)));
        let image = image.ok_or_else(|| {
            Error::new(ErrorCode::InvalidImage, format!("{missing} in {}; name another", self.settings.region))
        })?;
        let device = image.root_device_name().unwrap_or("/dev/sda1");
        let size = image
            .block_device_mappings()
            .iter()
            .find(|mapping| mapping.device_name() == Some(device))
            .and_then(|root| root.ebs()?.volume_size);
        let id = image.image_id().unwrap_or_default().to_owned();
        self.account.roots.lock().insert(id.clone(), (device.into(), size.unwrap_or_default()));
        Ok(id)
    }
}

/// The account that publishes Ubuntu's images.
fn canonical(region: &str) -> &'static str {
    match region {
        _ if region.starts_with("us-gov-") => "513442679011",
        _ if region.starts_with("cn-") => "837727238323",
        _ => "099720109477",
    }
}
