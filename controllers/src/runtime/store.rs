//! A cache, the watch that fills it, and the writes that pass through it.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use drover_api::{Timestamp, keys};
use drover_provider::causes;
use futures::TryStreamExt;
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{
    Api, Client,
    core::{DeserializeGuard, NamespaceResourceScope, ObjectMeta},
    runtime::watcher::{self, Event},
};
use parking_lot::{Mutex, RwLock};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};
use tokio::sync::{Semaphore, watch};

use super::{Backoff, Change, Entry, Error, Key, Pace, Result, Stored, api, cache::Cache, entry_meta, until};

/// A watch that has been silent for this long is taken for dead, and opened again.
const WATCH_SECONDS: u32 = 60;
const WRITES_IN_FLIGHT: usize = 24;

type Listener<K> = Box<dyn Fn(&Change<K>) + Send + Sync>;

pub struct Store<K> {
    client: Client,
    cache: RwLock<Cache<K>>,
    listener: OnceLock<Listener<K>>,
    synced: watch::Sender<bool>,
    writes: Semaphore,
    /// Objects that the cache may have wrong, since a write to them failed.
    doubts: Mutex<BTreeSet<Key>>,
}

/// Reading.
impl<K: Stored> Store<K> {
    pub fn new(client: Client) -> Self {
        let (cache, listener, synced, doubts) = Default::default();
        Self { client, cache, listener, synced, doubts, writes: Semaphore::new(WRITES_IN_FLIGHT) }
    }

    pub fn on_change(&self, listener: impl Fn(&Change<K>) + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    pub fn entry(&self, key: &Key) -> Option<Entry<K>> {
        self.cache.read().entry(key).cloned()
    }

    /// The object, if it exists and can be read.
    pub fn get(&self, key: &Key) -> Option<Arc<K>> {
        self.entry(key)?.ok()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.cache.read().keys().cloned().collect()
    }

    pub fn keys_in(&self, group: &str) -> Vec<Key> {
        self.cache.read().group(group).cloned().collect()
    }

    pub fn has_any(&self, group: &str) -> bool {
        self.cache.read().group(group).next().is_some()
    }

    pub fn entries_in(&self, group: &str) -> Vec<Entry<K>> {
        let cache = self.cache.read();
        cache.group(group).filter_map(|key| cache.entry(key).cloned()).collect()
    }

    /// The group's objects that can be read.
    pub fn all_in(&self, group: &str) -> Vec<Arc<K>> {
        self.entries_in(group).into_iter().flatten().collect()
    }

    fn update<C: IntoIterator<Item = Change<K>>>(&self, edit: impl FnOnce(&mut Cache<K>) -> C) {
        let changes = edit(&mut self.cache.write());
        if let Some(listener) = self.listener.get() {
            changes.into_iter().for_each(|change| listener(&change));
        }
    }
}

/// Watching.
impl<K: Stored> Store<K> {
    pub async fn synced(&self) {
        // The sender is ours, so it cannot have been dropped.
        let _ = self.synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// Watches for good.
    pub async fn follow(&self, namespace: Option<&str>)
    where
        K: kube::Resource<Scope = NamespaceResourceScope>,
    {
        let client = || self.client.clone();
        let objects = namespace.map_or_else(|| Api::all(client()), |namespace| Api::namespaced(client(), namespace));
        let mut backoff = Backoff::default();
        loop {
            let error = self.watch(objects.clone(), || backoff = Backoff::default()).await;
            tracing::warn!(kind = %K::kind(&()), %error, "cannot watch; if the kind is unknown, run `drover init`");
            backoff.fail(Timestamp::now(), Pace::millis(500, 15_000));
            tokio::time::sleep(until(backoff.until)).await;
        }
    }

    /// Lists, then watches until something fails.
    pub async fn watch(&self, objects: Api<DeserializeGuard<K>>, mut listed: impl FnMut()) -> Error {
        let label_selector = K::LABEL.map(String::from);
        let config = watcher::Config { label_selector, timeout: Some(WATCH_SECONDS), ..Default::default() };
        let mut events = std::pin::pin!(watcher::watcher(objects, config));
        let mut list = Vec::new();
        loop {
            match events.try_next().await {
                Ok(Some(Event::Init)) => self.cache.write().list_began(),
                Ok(Some(Event::InitApply(object))) => list.push(ingest(object)),
                Ok(Some(Event::InitDone)) => {
                    self.update(|cache| cache.listed(std::mem::take(&mut list)));
                    self.synced.send_replace(true);
                    listed();
                }
                Ok(Some(Event::Apply(object))) => {
                    let entry = ingest(object);
                    self.update(|cache| cache.watched(entry));
                }
                Ok(Some(Event::Delete(object))) => self.update(|cache| cache.watched_deletion(&ingest(object))),
                Ok(None) => return Error::Unanswered("the watch ended".into()),
                // The watch has fallen too far behind, and lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => list.clear(),
                Err(error) => return Error::Unanswered(causes(&error)),
            }
        }
    }
}

fn ingest<K: Stored>(DeserializeGuard(decoded): DeserializeGuard<K>) -> Entry<K> {
    match decoded {
        Ok(mut object) => {
            keep_last_editor(object.meta_mut());
            object.trim();
            Ok(Arc::new(object))
        }
        Err(mut unreadable) => {
            let object = Key::of(&unreadable.metadata);
            tracing::error!(kind = %K::kind(&()), %object, error = unreadable.error, "cannot read an object; mend it with kubectl edit");
            unreadable.metadata.managed_fields = None;
            Err(Arc::new(unreadable))
        }
    }
}

/// Cuts managedFields, which outweighs the rest of an object, down to the name of whoever last changed the spec.
fn keep_last_editor(meta: &mut ObjectMeta) {
    let edits = meta.managed_fields.take().into_iter().flatten().filter(|edit| {
        edit.manager.as_deref() != Some(keys::MANAGER)
            && edit.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some())
    });
    // Edits through /scale carry no time.
    let last = edits.max_by_key(|edit| edit.time.as_ref().map(|time| time.0));
    meta.managed_fields = last.map(|edit| vec![ManagedFieldsEntry { manager: edit.manager, ..Default::default() }]);
    if let Some(annotations) = &mut meta.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
}

/// The field manager that last changed the spec of a stored object.
pub fn last_editor(meta: &ObjectMeta) -> Option<&str> {
    meta.managed_fields.as_ref()?.first()?.manager.as_deref()
}

/// Writing. Each write names the state that it was planned from, and fails if the object has moved on.
impl<K: Stored> Store<K> {
    pub async fn create(&self, meta: &ObjectMeta, object: &impl Serialize) -> Result<()> {
        let url = K::url_path(&(), meta.namespace.as_deref());
        self.write(meta, Method::POST, url, JSON, drover_api::to_json(object)).await
    }

    pub async fn patch(&self, meta: &ObjectMeta, mut patch: Value) -> Result<()> {
        patch["metadata"]["resourceVersion"] = json!(meta.resource_version);
        self.write(meta, Method::PATCH, url::<K>(&Key::of(meta)), "application/merge-patch+json", patch).await
    }

    /// Replaces the whole status. Only drover writes it, so it is enough that the object is the same one.
    pub async fn set_status(&self, meta: &ObjectMeta, status: &impl Serialize) -> Result<()> {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": meta.uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let url = format!("{}/status", url::<K>(&Key::of(meta)));
        self.write(meta, Method::PATCH, url, "application/json-patch+json", patch).await
    }

    pub async fn delete(&self, meta: &ObjectMeta) -> Result<()> {
        let options = json!({"preconditions": {"uid": meta.uid, "resourceVersion": meta.resource_version}});
        self.write(meta, Method::DELETE, url::<K>(&Key::of(meta)), JSON, options).await
    }

    /// Takes drover's finalizer off.
    pub async fn release(&self, meta: &ObjectMeta) -> Result<()> {
        self.patch(meta, json!({"metadata": {"finalizers": finalizers(meta, keys::FINALIZER, false)}})).await
    }

    /// Reads afresh each object whose last write failed, and so may or may not have changed.
    pub async fn settle(&self) -> Result<()> {
        let doubts = self.doubts.lock().clone();
        for key in doubts {
            self.refresh(&key).await?;
        }
        Ok(())
    }

    pub async fn refresh(&self, key: &Key) -> Result<()> {
        let known = self.entry(key);
        match self.send(Method::GET, url::<K>(key), JSON, Vec::new()).await {
            Ok(answer) => self.absorb(answer.get())?,
            Err(error) if error.code() == Some(404) => {
                self.update(|cache| cache.answered_gone(entry_meta(known.as_ref()?)));
            }
            Err(error) => return Err(error),
        }
        self.doubts.lock().remove(key);
        Ok(())
    }

    async fn write(
        &self,
        meta: &ObjectMeta,
        method: Method,
        url: String,
        content_type: &str,
        body: Value,
    ) -> Result<()> {
        let deletes_at_once = method == Method::DELETE && meta.finalizers.as_ref().is_none_or(Vec::is_empty);
        let url = format!("{url}?fieldManager={}", keys::MANAGER);
        match self.send(method, url, content_type, body.to_string().into_bytes()).await {
            Ok(_) if deletes_at_once => self.update(|cache| cache.answered_gone(meta)),
            Ok(answer) => self.absorb(answer.get())?,
            Err(error) => {
                if error.is_stale() || error.may_have_landed() {
                    let key = Key::of(meta);
                    self.doubts.lock().insert(key.clone());
                    // If this fails too, the doubt stays for `settle`.
                    let _ = self.refresh(&key).await;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    async fn send(&self, method: Method, url: String, content_type: &str, body: Vec<u8>) -> Result<Box<RawValue>> {
        let request = http::Request::builder().method(method).uri(url).header("content-type", content_type).body(body);
        let request = request.map_err(kube::Error::HttpError)?;
        let _turn = self.writes.acquire().await;
        api(self.client.request(request)).await
    }

    fn absorb(&self, answer: &str) -> Result<()> {
        let entry: Entry<K> = ingest(serde_json::from_str(answer).map_err(kube::Error::SerdeError)?);
        let meta = entry_meta(&entry);
        if meta.deletion_timestamp.is_some() && meta.finalizers.as_ref().is_none_or(Vec::is_empty) {
            self.update(|cache| cache.answered_gone(meta));
        } else {
            self.update(|cache| cache.answered(entry));
        }
        Ok(())
    }
}

const JSON: &str = "application/json";

fn url<K: Stored>(key: &Key) -> String {
    let namespace = Some(key.namespace()).filter(|namespace| !namespace.is_empty());
    format!("{}/{}", K::url_path(&(), namespace), key.name())
}

/// The object's finalizers, with or without this one.
pub fn finalizers<'a>(meta: &'a ObjectMeta, finalizer: &'a str, held: bool) -> Vec<&'a str> {
    let others = meta.finalizers.iter().flatten().map(String::as_str).filter(|other| *other != finalizer);
    others.chain(held.then_some(finalizer)).collect()
}
