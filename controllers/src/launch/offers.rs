//! Asks the provider which type and image a launch gets, and pins the image on the Machines' set.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use drover_api::{Cluster, Fingerprint, Image, Machine, MachineSet, keys, names, stored, to_json};
use drover_provider::{Architecture, Offer};
use serde_json::json;

use crate::{
    context::Context,
    group,
    runtime::{Result, cloud},
    site::{Cloud, Site},
    wiring,
};

/// What the provider last answered, by type and image. A relist asks again.
pub type Offers = HashMap<Wish, Offer>;
type Wish = (Option<String>, Option<Image>);

pub type Pins = BTreeMap<Architecture, String>;

fn image_digest(set: &MachineSet) -> String {
    names::digest(&[&to_json(&set.spec.pool.template.spec.vm.image).to_string()], 10)
}

fn pins(set: &MachineSet) -> Pins {
    let is_current = match keys::annotation(&set.metadata, keys::IMAGES_FOR) {
        Some(digest) => digest == image_digest(set),
        // Only a lone set's template can have changed since.
        None => keys::label(&set.metadata, keys::DEPLOYMENT_LABEL).is_some(),
    };
    let text = keys::annotation(&set.metadata, keys::IMAGES).filter(|_| is_current);
    text.and_then(|text| stored::read_map(text).ok()).unwrap_or_default()
}

pub async fn offer(cx: &Context, cluster: &Cluster, site: &Site, wish: Wish) -> Result<Offer> {
    let known = site.offers.lock().get(&wish).cloned();
    if let Some(known) = known { Ok(known) } else { look_up(cx, cluster, site, wish).await }
}

async fn look_up(cx: &Context, cluster: &Cluster, site: &Site, wish: Wish) -> Result<Offer> {
    let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
    let offer = cloud("offer", provider.offer(&cluster, wish.0.as_deref(), wish.1.as_ref())).await?;
    site.offers.lock().insert(wish, offer.clone());
    Ok(offer)
}

/// Asks again for what the cluster's sets use, and forgets the rest.
pub async fn refresh_offers(cx: &Context, cluster: &Cluster, site: &Site) {
    let sets = cx.sets.all_in(&group::cluster(&site.key));
    let in_use = sets.iter().filter(|set| set.spec.pool.replicas > Some(0)).map(|set| &set.spec.pool.template.spec.vm);
    let mut offers = Offers::new();
    for wish in BTreeSet::from_iter(in_use.map(|vm| (vm.types.first().cloned(), vm.image.clone()))) {
        // A name that no longer finds an image is the next launch's to report.
        offers.extend(look_up(cx, cluster, site, wish.clone()).await.ok().map(|offer| (wish, offer)));
    }
    *site.offers.lock() = offers;
}

/// The offer for a launch that `machine` leads, with the image that its set has pinned.
pub async fn pinned(
    cx: &Context,
    cluster: &Cluster,
    site: &Site,
    machine: &Machine,
    vm_type: Option<String>,
) -> Result<Offer> {
    let image = &machine.spec.config.vm.image;
    let set = || {
        wiring::owner(&machine.metadata)
            .and_then(|set| cx.sets.get(&set))
            .filter(|set| set.spec.pool.template.spec.vm.image == *image)
    };
    let ask = |image: Option<Image>| offer(cx, cluster, site, (vm_type.clone(), image));
    if image.as_ref().is_some_and(|image| image.id.is_some()) {
        return ask(image.clone()).await;
    }
    // Launches in several zones must agree on one pin.
    let _turn = site.pinning.lock().await;
    let mut pins = set().as_deref().map(pins).unwrap_or_default();
    // A pin holds even if its name no longer finds any image.
    if let Some(id) = pins.values().next() {
        let offer = ask(Some(Image { id: Some(id.clone()), ..Image::default() })).await?;
        if let Some(id) = pins.get(&offer.architecture) {
            return Ok(Offer { image_id: id.clone(), ..offer });
        }
    }
    let mut offer = look_up(cx, cluster, site, (vm_type.clone(), image.clone())).await?;
    if let Some(set) = set() {
        // A set that has lost its pins takes the image that its Machines run.
        if let Some(id) = running_image(cx, &set, &offer.vm_type).filter(|id| pins.is_empty() && *id != offer.image_id)
        {
            offer = ask(Some(Image { id: Some(id), ..Image::default() })).await.unwrap_or(offer);
        }
        pins.insert(offer.architecture, offer.image_id.clone());
        let annotations = json!({keys::IMAGES: stored::write(&pins), keys::IMAGES_FOR: image_digest(&set)});
        cx.sets.patch(&set.metadata, json!({"metadata": {"annotations": annotations}})).await?;
    }
    Ok(offer)
}

fn running_image(cx: &Context, set: &MachineSet, vm_type: &str) -> Option<String> {
    let wanted = Fingerprint::of(&set.spec.pool.template.spec);
    let machines = cx.machines.all_in(&group::owner(set.metadata.namespace.as_deref(), set.metadata.uid.as_deref()));
    let mut records = machines.iter().filter_map(|machine| machine.record());
    let sibling = records.find(|record| record.vm_type == vm_type && !record.applied.differs(&wanted, "vm.image"))?;
    Some(sibling.image_id)
}

/// The image that the set's name now finds, if that is not the pinned one. The outer `None` means that nobody has asked.
pub fn newer_image(site: &Site, set: &MachineSet) -> Option<Option<String>> {
    let vm = &set.spec.pool.template.spec.vm;
    let offer = site.offers.lock().get(&(vm.types.first().cloned(), vm.image.clone()))?.clone();
    Some(pins(set).get(&offer.architecture).filter(|pin| **pin != offer.image_id).map(|_| offer.image_id))
}
