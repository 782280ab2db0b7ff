//! moto, behind a proxy that adds what it lacks: client tokens, lagging reads, lost replies, throttling and no capacity.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use axum::http::{HeaderMap, StatusCode};
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::stand_in::{Instance, Ledger, StandIn, python_file};
use crate::harness::*;

type Form = BTreeMap<String, String>;
type Answer = (StatusCode, String);

pub struct Ec2 {
    _moto: Process,
    proxy: Arc<Proxy>,
    url: String,
}

struct Proxy {
    moto: String,
    http: reqwest::Client,
    ledger: Arc<Mutex<Ledger>>,
    wire: Tripwire,
    /// By client token: the request, and what it was answered.
    tokens: tokio::sync::Mutex<HashMap<String, (Form, Answer)>>,
}

/// The text of each element of this name.
fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    xml.split(&format!("<{name}>")).skip(1).filter_map(|rest| rest.split('<').next()).collect()
}

fn refusal(status: u16, code: &str, message: &str) -> Answer {
    // EC2 and the other services wrap their errors differently, and this reads as either.
    let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    (StatusCode::from_u16(status).unwrap(), format!("<ErrorResponse><Errors>{error}</Errors>{error}</ErrorResponse>"))
}

impl Proxy {
    async fn forward(&self, service: &str, form: &Form) -> Answer {
        let mut encoder = reqwest::Url::parse("http://form").unwrap();
        encoder.query_pairs_mut().extend_pairs(form);
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=key/20270101/eu-west-1/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        let request = self
            .http
            .post(&self.moto)
            .header("authorization", signature)
            .header("content-type", "application/x-www-form-urlencoded");
        match request.body(encoder.query().unwrap().to_owned()).send().await {
            Ok(answer) => (answer.status(), answer.text().await.unwrap_or_default()),
            Err(error) => refusal(503, "Unavailable", &error.to_string()),
        }
    }

    async fn handle(self: Arc<Self>, headers: HeaderMap, body: String) -> Answer {
        let mut form: Form =
            reqwest::Url::parse(&format!("http://form?{body}")).unwrap().query_pairs().into_owned().collect();
        let scope: Vec<_> =
            headers["authorization"].to_str().unwrap().split("Credential=").nth(1).unwrap().split('/').collect();
        let (key, service, action) = (scope[0], scope[3], form["Action"].clone());
        {
            let mut ledger = self.ledger.lock();
            ledger.calls.push(format!("{service}:{action}"));
            if ledger.faults.credentials.is_some_and(|generation| key != format!("key{generation}")) {
                return refusal(401, "AuthFailure", "the credentials could not be validated");
            }
            if ledger.chance(|faults| faults.throttle) {
                return refusal(503, "RequestLimitExceeded", "slow down");
            }
            match action.as_str() {
                "DescribeInstances" if !ledger.faults.invisible_for.is_zero() => hide_new_instances(&ledger, &mut form),
                "GetConsoleOutput" => {
                    return (
                        StatusCode::OK,
                        format!(
                            "<GetConsoleOutputResponse><output>{}</output></GetConsoleOutputResponse>",
                            STANDARD.encode(&ledger.console)
                        ),
                    );
                }
                _ => {}
            }
        }
        if action == "RunInstances" {
            self.wire.pass().await;
            // In a task, so that it takes effect even if the caller has gone.
            let answer = tokio::spawn(self.clone().launch(form)).await.unwrap();
            self.wire.pass().await;
            return if self.ledger.lock().chance(|faults| faults.lose_replies) {
                (StatusCode::BAD_GATEWAY, String::new())
            } else {
                answer
            };
        }
        let (status, mut xml) = self.forward(service, &form).await;
        let mut ledger = self.ledger.lock();
        if action == "TerminateInstances" {
            elements(&xml, "instanceId")
                .into_iter()
                .for_each(|id| ledger.instances.get_mut(id).unwrap().is_running = false);
        }
        for host in elements(&xml.clone(), "DNSName") {
            xml = xml.replace(host, &ledger.balancer_hosts[usize::from(host.starts_with("droverp"))]);
        }
        (status, xml)
    }

    async fn launch(self: Arc<Self>, form: Form) -> Answer {
        let mut tokens = self.tokens.lock().await;
        // A token counts only in the zone of its subnet.
        let token = format!("{} {}", form["ClientToken"], form["NetworkInterface.1.SubnetId"]);
        match tokens.get(&token) {
            Some((first, answer)) if *first == form => return answer.clone(),
            Some(_) => return refusal(400, "IdempotentParameterMismatch", "the token was used with other parameters"),
            None => {}
        }
        let user_data = STANDARD.decode(&form["UserData"]).unwrap();
        assert!(user_data.len() <= 16 * 1024 && form["ClientToken"].len() <= 64);
        if self.ledger.lock().faults.no_capacity.contains(&form["InstanceType"].as_str()) {
            return refusal(500, "InsufficientInstanceCapacity", "there are none left");
        }
        if self.ledger.lock().faults.no_quota {
            return refusal(400, "VcpuLimitExceeded", "the quota is used up");
        }
        // moto launches the least that is asked for, and EC2 the most. It makes only one VM with a named interface.
        let mut all = form.clone();
        all.insert("MinCount".into(), form["MaxCount"].clone());
        for (name, value) in all.extract_if(.., |name, _| name.starts_with("NetworkInterface.")).collect::<Vec<_>>() {
            all.insert(name.replace("NetworkInterface.1.", ""), value);
        }
        let answer = self.forward("ec2", &all).await;
        let mut ledger = self.ledger.lock();
        for id in elements(&answer.1, "instanceId").into_iter().collect::<BTreeSet<_>>() {
            let (zone, [vm_type, image]) = (
                elements(&answer.1, "availabilityZone")[0].to_owned(),
                ["InstanceType", "ImageId"].map(|name| form[name].clone()),
            );
            let (provider_id, user_data) = (format!("aws:///{zone}/{id}"), user_data.clone());
            ledger.instances.insert(
                id.into(),
                Instance {
                    provider_id,
                    name: id.into(),
                    zone,
                    vm_type,
                    image,
                    user_data,
                    launched: Instant::now(),
                    is_running: true,
                },
            );
        }
        if answer.0.is_success() {
            ledger.launches.push(json!(form));
            tokens.insert(token, (form, answer.clone()));
        }
        answer
    }
}

fn hide_new_instances(ledger: &Ledger, form: &mut Form) {
    let own = form.iter().find(|(_, value)| *value == "instance-id").map(|(name, _)| name.replace(".Name", ""));
    let filter = own.clone().unwrap_or("Filter.3".into());
    let asked: Vec<_> =
        form.extract_if(.., |name, _| name.starts_with(&format!("{filter}.Value"))).map(|(_, id)| id).collect();
    let visible = ledger.instances.keys().filter(|id| ledger.is_visible(id) && (own.is_none() || asked.contains(id)));
    form.insert(format!("{filter}.Name"), "instance-id".into());
    form.extend(
        visible
            .cloned()
            .chain(["i-none".into()])
            .enumerate()
            .map(|(index, id)| (format!("{filter}.Value.{}", index + 1), id)),
    );
}

impl Ec2 {
    fn ask(&self, service: &str, query: &str) -> String {
        let version = if service == "ec2" { "2016-11-15" } else { "2015-12-01" };
        let pairs = query.split('&').filter_map(|pair| pair.split_once('=')).chain([("Version", version)]);
        let (status, xml) =
            block_on(self.proxy.forward(service, &pairs.map(|(name, value)| (name.into(), value.into())).collect()));
        assert!(status.is_success(), "{xml}");
        xml
    }

    fn own_groups(&self) -> String {
        self.ask("ec2", "Action=DescribeSecurityGroups&Filter.1.Name=group-name&Filter.1.Value.1=drover*")
    }
}

impl StandIn for Ec2 {
    const NAME: &'static str = "aws";
    const LAUNCH_CALL: &'static str = "ec2:RunInstances";
    const ZONES: [&'static str; 3] = ["eu-west-1a", "eu-west-1b", "eu-west-1c"];
    const TYPES: [&'static str; 3] = ["m7i.large", "m6i.large", "m7g.large"];

    fn start(home: &Home, wire: Tripwire) -> Self {
        let images = [("amd64", "x86_64", "0a"), ("arm64", "arm64", "0b")].map(|(built_for, architecture, id)| {
            json!({
                "ami_id": format!("ami-{id}"), "name": format!("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{built_for}-server-20260101"),
                "description": "", "owner_id": "099720109477", "public": true, "virtualization_type": "hvm", "architecture": architecture,
                "state": "available", "image_type": "machine", "hypervisor": "xen", "root_device_name": "/dev/sda1", "root_device_type": "ebs",
            })
        });
        home.write("amis.json", json!(images).to_string());
        let port = drover_embedded::process::free_port().unwrap().to_string();
        let mut moto = home.program(python_file("*/bin/python"));
        moto.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &port])
            .env("MOTO_AMIS_PATH", home.path("amis.json"))
            .env("MOTO_ENABLE_AMI_VALIDATION", "1");
        let moto = home.spawn(&mut moto, "moto.log");
        until("moto listens", || std::net::TcpStream::connect(format!("127.0.0.1:{port}")), Result::is_ok).unwrap();

        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let proxy = Arc::new(Proxy {
            moto: format!("http://127.0.0.1:{port}"),
            http,
            ledger: Ledger::new(),
            wire,
            tokens: Default::default(),
        });
        let handler = proxy.clone();
        Self {
            _moto: moto,
            url: serve(axum::Router::new().fallback(move |headers, body| handler.handle(headers, body))),
            proxy,
        }
    }

    fn ledger(&self) -> &Arc<Mutex<Ledger>> {
        &self.proxy.ledger
    }

    fn endpoint(&self) -> (&'static str, &str) {
        ("AWS_ENDPOINT_URL", &self.url)
    }

    fn provider() -> Value {
        json!({"aws": {"region": "eu-west-1"}})
    }

    fn credentials(generation: u8) -> Value {
        json!({"AWS_ACCESS_KEY_ID": format!("key{generation}\n"), "AWS_SECRET_ACCESS_KEY": "secret"})
    }

    fn resources(&self) -> Vec<String> {
        let listings = [
            (
                self.ask("ec2", "Action=DescribeInstances&Filter.1.Name=instance-state-name&Filter.1.Value.1=running"),
                "instanceId",
            ),
            (self.ask("ec2", "Action=DescribeVolumes"), "volumeId"),
            (self.own_groups(), "groupName"),
            (self.ask("elasticloadbalancing", "Action=DescribeLoadBalancers"), "LoadBalancerName"),
            (self.ask("elasticloadbalancing", "Action=DescribeTargetGroups"), "TargetGroupName"),
        ];
        listings.iter().flat_map(|(xml, name)| elements(xml, name)).map(String::from).collect()
    }

    fn api_servers(&self) -> BTreeSet<String> {
        let groups = self.ask("elasticloadbalancing", "Action=DescribeTargetGroups");
        let health = elements(&groups, "TargetGroupArn")
            .into_iter()
            .map(|arn| self.ask("elasticloadbalancing", &format!("Action=DescribeTargetHealth&TargetGroupArn={arn}")));
        elements(&health.collect::<String>(), "Id").into_iter().map(String::from).collect()
    }

    fn open_ranges(&self) -> BTreeSet<String> {
        let groups = self.own_groups();
        let inbound = groups.split("<ipPermissions>").skip(1).filter_map(|rest| rest.split("</ipPermissions>").next());
        inbound.flat_map(|rules| elements(rules, "cidrIp")).map(String::from).collect()
    }
}
