//! Machine types and images.

use drover_api::{ErrorCode, Image};
use drover_provider::{Architecture, Error, Offer, Result};
use google_cloud_compute_v1::model::{MachineType, machine_type};

use crate::Scope;

const DEFAULT_TYPE: &str = "e2-standard-2";

impl Scope<'_> {
    /// `None` if the zone does not have it.
    pub async fn machine_type(&self, zone: &str, name: &str) -> Result<Option<MachineType>> {
        check_name("vm.types", name)?;
        self.api
            .call_unless(
                404,
                self.api
                    .machine_types
                    .get()
                    .set_project(&self.settings.project)
                    .set_zone(zone)
                    .set_machine_type(name)
                    .send(),
            )
            .await
    }

    pub async fn offer(&self, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer> {
        let vm_type = vm_type.unwrap_or(DEFAULT_TYPE);
        for zone in self.zones(false).await? {
            if let Some(found) = self.machine_type(&zone, vm_type).await? {
                let architecture = if found.architecture == Some(machine_type::Architecture::Arm64) {
                    Architecture::Arm64
                } else {
                    Architecture::Amd64
                };
                let gpus = found
                    .accelerators
                    .iter()
                    .filter(|gpu| gpu.guest_accelerator_type.as_ref().is_some_and(|kind| kind.starts_with("nvidia")));
                let size = drover_provider::Size {
                    cpus: found.guest_cpus.unwrap_or_default().into(),
                    memory_mib: found.memory_mb.unwrap_or_default().into(),
                    gpus: gpus.filter_map(|gpu| gpu.guest_accelerator_count).map(i64::from).sum(),
                };
                return Ok(Offer {
                    size,
                    vm_type: vm_type.into(),
                    architecture,
                    image_id: self.resolve(image, architecture).await?,
                });
            }
        }
        Err(Error::invalid(format!(
            "vm.types: no zone of {} has the type {vm_type}; name one that does",
            self.settings.region
        )))
    }

    /// A name is a family's or an image's, and its owner is a project.
    async fn resolve(&self, image: Option<&Image>, architecture: Architecture) -> Result<String> {
        let stock = format!("ubuntu-2404-lts-{architecture}");
        let (project, name, may_be_family) = match image {
            Some(Image { id: Some(id), .. }) => match id.rsplit('/').collect::<Vec<_>>()[..] {
                [name, "images", "global", project, "projects", ..] => (project, name, false),
                _ => {
                    return Err(Error::new(
                        ErrorCode::InvalidImage,
                        format!("vm.image.id: {id:?} is not of the form projects/PROJECT/global/images/NAME"),
                    ));
                }
            },
            Some(Image { name, owner, .. }) => {
                (owner.as_ref().unwrap_or(&self.settings.project).as_str(), name.as_deref().unwrap_or_default(), true)
            }
            None => ("ubuntu-os-cloud", stock.as_str(), true),
        };
        check_name("vm.image", project)?;
        check_name("vm.image", name)?;
        let (images, mut found) = (&self.api.images, None);
        if may_be_family {
            found = self
                .api
                .call_unless(404, images.get_from_family().set_project(project).set_family(name).send())
                .await?;
        }
        if found.is_none() {
            found = self.api.call_unless(404, images.get().set_project(project).set_image(name).send()).await?;
        }
        let missing = || {
            Error::new(
                ErrorCode::InvalidImage,
                format!("vm.image: project {project} has no image or family {name}; name another"),
            )
        };
        Ok(format!("projects/{project}/global/images/{}", found.and_then(|image| image.name).ok_or_else(missing)?))
    }
}

/// A name becomes part of a URL's path.
fn check_name(field: &str, name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_lowercase())
        && name
            .bytes()
            .all(|letter| letter.is_ascii_lowercase() || letter.is_ascii_digit() || b"-.:".contains(&letter));
    let refusal =
        || Error::invalid(format!("{field}: {name:?} is no name on GCE; use lower-case letters, digits and -"));
    is_plain.then_some(()).ok_or_else(refusal)
}
