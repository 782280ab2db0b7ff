//! A Compute Engine server that takes only what Google's discovery document allows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, LazyLock},
    time::Instant,
};

use axum::{
    Json,
    extract::Query,
    http::{HeaderMap, Method, StatusCode, Uri},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use drover_api::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    discovery,
    stand_in::{Instance, Ledger, StandIn},
};
use crate::harness::*;

const REGION: &str = "projects/demo-project/regions/europe-west1";
const LINK: &str = "https://www.googleapis.com/compute/v1/";
const PAGE: usize = 500;

type Refusal = (u16, &'static str, String);

pub struct Gce {
    state: Arc<Mutex<State>>,
    ledger: Arc<Mutex<Ledger>>,
    url: String,
}

#[derive(Default)]
struct State {
    /// What the project has from the start, and what has been made, by path.
    given: BTreeMap<String, Value>,
    made: BTreeMap<String, Value>,
    operations: HashMap<String, Value>,
    /// The instances of each group.
    members: BTreeMap<String, BTreeSet<String>>,
}

struct Call<'a> {
    id: &'a str,
    path: &'a str,
    query: &'a BTreeMap<String, String>,
    body: Value,
}

fn last(path: &str) -> &str {
    path.rsplit('/').next().unwrap()
}

fn missing(path: &str) -> Refusal {
    (404, "notFound", format!("The resource '{path}' was not found"))
}

impl State {
    fn answer(&mut self, ledger: &mut Ledger, Call { id, path, query, mut body }: Call) -> Result<Value, Refusal> {
        let (parent, verb) = (path.rsplit_once('/').unwrap().0, id.rsplit('.').next().unwrap());
        let name = query
            .get("requestId")
            .cloned()
            .unwrap_or_else(|| format!("operation-{}", self.operations.len()))
            .replace('-', "");
        let name = format!("op{name}");
        let mut done = json!({"name": name, "status": "DONE", "endTime": Timestamp::now()});
        if let [_, _, scope @ ("zones" | "regions"), place, ..] = path.split('/').collect::<Vec<_>>()[..] {
            done[scope.trim_end_matches('s')] = json!(format!("{LINK}projects/demo-project/{scope}/{place}"));
        }
        match verb {
            "get" | "getFromFamily" => {
                return self.made.get(path).or(self.given.get(path)).cloned().ok_or_else(|| missing(path));
            }
            "wait" => return self.operations.get(last(parent)).cloned().ok_or_else(|| missing(parent)),
            "list" => return self.list(ledger, path, query),
            "listInstances" => {
                return Ok(
                    json!({"items": self.members.get(parent).into_iter().flatten().map(|vm| json!({"instance": vm})).collect::<Vec<_>>()}),
                );
            }
            "getSerialPortOutput" => return Ok(json!({"contents": ledger.console})),
            _ if self.operations.contains_key(&name) => return Ok(self.operations[&name].clone()),
            "bulkInsert" => done = merged(done, self.launch(ledger, parent, &body)?),
            "insert" => {
                let path = format!("{path}/{}", text(&body["name"]));
                if id.contains("addresses") {
                    body["address"] = json!(ledger.balancer_hosts[usize::from(body["addressType"] == "EXTERNAL")]);
                }
                body["selfLink"] = json!(format!("{LINK}{path}"));
                if self.made.insert(path.clone(), body).is_some() {
                    return Err((409, "alreadyExists", format!("The resource '{path}' already exists")));
                }
            }
            "update" => *self.made.get_mut(path).ok_or_else(|| missing(path))? = body,
            "delete" => {
                let link = format!("{LINK}{path}\"");
                if self.made.iter().any(|(other, resource)| {
                    other != path && !other.contains("/instances/") && resource.to_string().contains(&link)
                }) {
                    return Err((400, "resourceInUseByAnotherResource", format!("{path} is in use")));
                }
                self.made.remove(path).ok_or_else(|| missing(path))?;
                self.members.remove(path);
                self.members.values_mut().for_each(|members| members.retain(|member| member != path));
                ledger.instances.get_mut(last(path)).into_iter().for_each(|instance| instance.is_running = false);
            }
            "setLabels" => {
                let instance = self.made.get_mut(parent).ok_or_else(|| missing(parent))?;
                if instance["labelFingerprint"] != body["labelFingerprint"] {
                    return Err((412, "conditionNotMet", "the fingerprint is stale".into()));
                }
                check_labels(&body["labels"])?;
                (instance["labels"], instance["labelFingerprint"]) =
                    (body["labels"].take(), json!(format!("{:08}", self.operations.len())));
            }
            "addInstances" | "removeInstances" => {
                let members = self.members.entry(parent.into()).or_default();
                for vm in body["instances"].as_array().unwrap().iter().map(|link| text(&link["instance"]).to_owned()) {
                    if !if verb == "addInstances" {
                        self.made.contains_key(&vm) && members.insert(vm)
                    } else {
                        members.remove(&vm)
                    } {
                        return Err((400, "invalid", "the instance is in the wrong state for that".into()));
                    }
                }
            }
            "reset" => {}
            _ => return Err((501, "notImplemented", format!("the stand-in has no {id}"))),
        }
        self.operations.insert(name, done.clone());
        Ok(json!({"name": done["name"], "status": "RUNNING", "zone": done["zone"], "region": done["region"]}))
    }

    fn list(&self, ledger: &Ledger, path: &str, query: &BTreeMap<String, String>) -> Result<Value, Refusal> {
        let wanted: Box<dyn Fn(&Value) -> bool> = match query["filter"].split(' ').collect::<Vec<_>>()[..] {
            ["name", "eq", pattern] => {
                let pattern = regex::Regex::new(&format!("^{}$", pattern.trim_matches('"'))).unwrap();
                Box::new(move |vm| pattern.is_match(text(&vm["name"])))
            }
            [label, "=", value] if label.starts_with("labels.") => {
                Box::new(move |vm| vm["labels"][&label["labels.".len()..]] == value.trim_matches('"'))
            }
            _ => return Err((400, "invalid", "the filter is not understood".into())),
        };
        let skip: usize = query.get("pageToken").and_then(|token| token.parse().ok()).unwrap_or(0);
        let found =
            self.made.iter().filter(|(own, vm)| own.starts_with(path) && wanted(vm) && ledger.is_visible(last(own)));
        let items: Vec<_> = found.map(|(_, vm)| vm).skip(skip).take(PAGE).collect();
        Ok(json!({"nextPageToken": (items.len() == PAGE).then(|| (skip + PAGE).to_string()), "items": items}))
    }

    /// Returns what its operation ends with.
    fn launch(&mut self, ledger: &mut Ledger, instances: &str, body: &Value) -> Result<Value, Refusal> {
        let (properties, zone) = (&body["instanceProperties"], instances.split('/').nth(3).unwrap());
        let (vm_type, image) =
            (text(&properties["machineType"]), text(&properties["disks"][0]["initializeParams"]["sourceImage"]));
        self.given.get(image).ok_or_else(|| missing(image))?;
        let failure = |code: &str, message: &str| json!({"error": {"errors": [{"code": "VM_MIN_COUNT_NOT_REACHED"}, {"code": code, "message": message}]}});
        if ledger.faults.no_capacity.contains(&vm_type) {
            return Ok(failure("ZONE_RESOURCE_POOL_EXHAUSTED", "there are none left"));
        }
        if ledger.faults.no_quota {
            return Ok(failure("QUOTA_EXCEEDED", "the quota is used up"));
        }
        let names = body["perInstanceProperties"].as_object().unwrap();
        let legal = regex::Regex::new("^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$").unwrap();
        if !names.keys().all(|name| legal.is_match(name)) || text(&body["count"]).parse() != Ok(names.len()) {
            return Err((400, "invalid", "the names are not valid".into()));
        }
        check_labels(&properties["labels"])?;
        for name in names.keys() {
            let instance = json!({
                "name": name, "status": "RUNNING", "machineType": format!("{LINK}zones/{zone}/machineTypes/{vm_type}"),
                "creationTimestamp": Timestamp::now(), "labels": properties["labels"], "labelFingerprint": "AAAA", "metadata": properties["metadata"],
            });
            assert!(self.made.insert(format!("{instances}/{name}"), instance).is_none(), "{name} was launched twice");
            let (provider_id, user_data) = (
                format!("gce://demo-project/{zone}/{name}"),
                text(&properties["metadata"]["items"][0]["value"]).into(),
            );
            let [zone, vm_type, image] = [zone, vm_type, image].map(String::from);
            ledger.instances.insert(
                name.clone(),
                Instance {
                    provider_id,
                    name: name.clone(),
                    zone,
                    vm_type,
                    image,
                    user_data,
                    launched: Instant::now(),
                    is_running: true,
                },
            );
        }
        ledger.launches.push(body.clone());
        Ok(
            json!({"instancesBulkInsertOperationMetadata": {"perLocationStatus": {zone: {"createdVmCount": names.len()}}}}),
        )
    }
}

/// The generation of the key that signed a request's token.
fn signer(headers: &HeaderMap) -> String {
    let header = headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ").split('.').next().unwrap();
    text(&serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(header).unwrap()).unwrap()["kid"]).into()
}

fn given() -> BTreeMap<String, Value> {
    let mut given = BTreeMap::from([
        (REGION.into(), json!({"zones": Gce::ZONES.map(|zone| format!("{LINK}projects/demo-project/zones/{zone}"))})),
        (
            format!("{REGION}/subnetworks/default"),
            json!({"network": format!("{LINK}projects/demo-project/global/networks/default")}),
        ),
        (
            "projects/host/regions/europe-west1/subnetworks/shared".into(),
            json!({"network": format!("{LINK}projects/host/global/networks/vpc")}),
        ),
    ]);
    for (zone, vm_type) in Gce::ZONES.iter().flat_map(|zone| Gce::TYPES.map(|vm_type| (zone, vm_type))) {
        let architecture = if vm_type == Gce::TYPES[2] { "ARM64" } else { "X86_64" };
        given.insert(
            format!("projects/demo-project/zones/{zone}/machineTypes/{vm_type}"),
            json!({"architecture": architecture, "guestCpus": 2, "memoryMb": 8192}),
        );
    }
    for architecture in ["amd64", "arm64"] {
        let name = format!("ubuntu-2404-noble-{architecture}-v20260101");
        for path in [format!("family/ubuntu-2404-lts-{architecture}"), name.clone()] {
            given.insert(format!("projects/ubuntu-os-cloud/global/images/{path}"), json!({"name": name}));
        }
    }
    given
}

impl StandIn for Gce {
    const NAME: &'static str = "gce";
    const LAUNCH_CALL: &'static str = "compute.instances.bulkInsert";
    const ZONES: [&'static str; 3] = ["europe-west1-b", "europe-west1-c", "europe-west1-d"];
    const TYPES: [&'static str; 3] = ["n2-standard-2", "e2-standard-2", "t2a-standard-2"];

    fn start(_: &Home, wire: Tripwire) -> Self {
        let (state, ledger) = (Arc::new(Mutex::new(State { given: given(), ..State::default() })), Ledger::new());
        let shared = (state.clone(), ledger.clone());
        let handle = async move |verb: Method,
                                 uri: Uri,
                                 Query(query): Query<BTreeMap<String, String>>,
                                 headers: HeaderMap,
                                 body: String| {
            let (path, body) =
                (uri.path().trim_start_matches("/compute/v1/"), serde_json::from_str(&body).unwrap_or_default());
            let is_launch = path.ends_with("/bulkInsert");
            let answer = || {
                let id = discovery::check(verb.as_str(), path, &query, &body).map_err(|why| (400, "invalid", why))?;
                let mut ledger = shared.1.lock();
                ledger.calls.push(id.into());
                if ledger.faults.credentials.is_some_and(|generation| signer(&headers) != generation.to_string()) {
                    return Err((401, "authError", "the credentials could not be validated".into()));
                }
                if ledger.chance(|faults| faults.throttle) {
                    return Err((403, "rateLimitExceeded", "slow down".into()));
                }
                let answer = shared.0.lock().answer(&mut ledger, Call { id, path, query: &query, body })?;
                if is_launch && ledger.chance(|faults| faults.lose_replies) {
                    Err((503, "backendError", "the reply was lost".into()))
                } else {
                    Ok(answer)
                }
            };
            if is_launch {
                wire.pass().await;
            }
            let answer = answer();
            if is_launch {
                wire.pass().await;
            }
            answer.map(Json).map_err(|(code, reason, message): Refusal| {
                let error = json!({"code": code, "message": message, "errors": [{"message": message, "domain": "global", "reason": reason}]});
                (StatusCode::from_u16(code).unwrap(), Json(json!({"error": error})))
            })
        };
        Self { state, ledger, url: serve(axum::Router::new().fallback(handle)) }
    }

    fn ledger(&self) -> &Arc<Mutex<Ledger>> {
        &self.ledger
    }

    fn endpoint(&self) -> (&'static str, &str) {
        ("DROVER_GCE_ENDPOINT", &self.url)
    }

    fn provider() -> Value {
        json!({"gce": {"project": "demo-project", "region": "europe-west1"}})
    }

    /// A service account signs its own tokens, so no token server is asked.
    fn credentials(generation: u8) -> Value {
        static KEY: LazyLock<String> =
            LazyLock::new(|| rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem());
        let key = json!({
            "type": "service_account", "project_id": "demo-project", "client_email": "drover@demo-project.example",
            "private_key_id": generation.to_string(), "private_key": *KEY,
        });
        json!({"key.json": key.to_string()})
    }

    fn resources(&self) -> Vec<String> {
        self.state.lock().made.keys().cloned().collect()
    }

    fn api_servers(&self) -> BTreeSet<String> {
        self.state.lock().members.values().flatten().map(|path| last(path).into()).collect()
    }

    fn open_ranges(&self) -> BTreeSet<String> {
        let state = self.state.lock();
        let rules = state.made.iter().filter(|(path, _)| !path.ends_with("-health"));
        rules
            .flat_map(|(_, rule)| rule["sourceRanges"].as_array().into_iter().flatten())
            .map(|range| text(range).into())
            .collect()
    }
}

fn check_labels(labels: &Value) -> Result<(), Refusal> {
    let legal = regex::Regex::new("^[a-z][-_a-z0-9]{0,62}=[-_a-z0-9]{0,63}$").unwrap();
    let mut pairs = labels.as_object().into_iter().flatten().map(|(key, value)| format!("{key}={}", text(value)));
    pairs.find(|pair| !legal.is_match(pair)).map_or(Ok(()), |pair| Err((400, "invalid", format!("{pair} is no label"))))
}
