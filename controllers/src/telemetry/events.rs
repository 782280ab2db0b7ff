//! An Event each time that an object comes to need a person. Routine progress has none, since it would cost writes.

use std::time::Duration;

use drover_api::{GROUP, Timestamp, keys};
use k8s_openapi::{api::events::v1::Event, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, ResourceExt, api::PostParams, core::ObjectMeta};
use tokio::sync::mpsc;

use super::{Reported, before_and_after, stall};
use crate::runtime::{Change, api};

/// When thousands stall together, the first few tell why.
const BACKLOG: usize = 50;
const PAUSE: Duration = Duration::from_millis(100);
/// The API server takes a note of 1,024 bytes.
const NOTE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Events(mpsc::Sender<Event>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (sender, mut backlog) = mpsc::channel::<Event>(BACKLOG);
        tokio::spawn(async move {
            while let Some(event) = backlog.recv().await {
                let events = Api::<Event>::namespaced(client.clone(), &event.namespace().unwrap_or_default());
                if let Err(error) = api(events.create(&PostParams::default(), &event)).await {
                    tracing::debug!(%error, "cannot record an Event");
                }
                tokio::time::sleep(PAUSE).await;
            }
        });
        Self(sender)
    }

    pub fn notice<K: Reported>(&self, change: &Change<K>) {
        let [Some(before), Some(after)] = before_and_after(change) else { return };
        let is_news = |now: &&drover_api::Condition| stall(before).is_none_or(|was| was.reason != now.reason);
        let Some(stalled) = stall(after).filter(is_news) else { return };
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", after.name_any())),
                namespace: after.namespace(),
                ..ObjectMeta::default()
            },
            regarding: Some(after.object_ref(&())),
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some("Warning".into()),
            reason: Some(stalled.reason.clone()),
            action: Some("Reconcile".into()),
            note: Some(stalled.message[..stalled.message.floor_char_boundary(NOTE_BYTES)].into()),
            reporting_controller: Some(format!("{GROUP}/manager")),
            reporting_instance: Some(keys::MANAGER.into()),
            ..Event::default()
        };
        self.0.try_send(event).ok();
    }
}
