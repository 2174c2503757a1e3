//! DeviceTaintRules, in whichever version the cluster serves.

use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, GroupVersionKind, ListParams, NotUsed, Object, PostParams},
};
use node_health_core::fleet::taints::{DeviceName, Rule};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::limited;
use crate::identity::stable_hash;

const GROUP: &str = "resource.k8s.io";

/// The versions that have one of the two kinds in the form that is read here, the best first.
const VERSIONS: [&str; 4] = ["v1", "v1beta2", "v1beta1", "v1alpha3"];

/// After the prefix: the key of the taint and of the rules' label, and the rules' annotations.
const UNHEALTHY: &str = "unhealthy";
const NODE: &str = "node";
const ADDRESS: &str = "pci-address";

pub type RuleObject = Object<RuleSpec, NotUsed>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuleSpec {
    device_selector: Selector,
    taint: Taint,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Selector {
    driver: SmolStr,
    pool: SmolStr,
    device: SmolStr,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
    effect: String,
}

/// The two kinds, as the cluster serves them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Served {
    pub rules: ApiResource,
    pub slices: ApiResource,
}

impl Served {
    /// `None` if the cluster lacks one of them.
    pub async fn find(client: &Client) -> kube::Result<Option<Self>> {
        let mut kinds = Vec::new();
        for version in VERSIONS {
            match limited(client.list_api_group_resources(&format!("{GROUP}/{version}"))).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                list => kinds.extend(
                    list?
                        .resources
                        .into_iter()
                        .map(|it| GroupVersionKind::gvk(GROUP, version, &it.kind)),
                ),
            }
        }
        let best = |kind| {
            kinds
                .iter()
                .find(|it| it.kind == kind)
                .map(ApiResource::from_gvk)
        };
        let both = best("DeviceTaintRule").zip(best("ResourceSlice"));
        Ok(both.map(|(rules, slices)| Self { rules, slices }))
    }
}

/// The rules of the agents with one prefix.
pub struct Rules<'a> {
    pub api: Api<RuleObject>,
    resource: &'a ApiResource,
    prefix: &'a str,
}

impl<'a> Rules<'a> {
    pub fn new(client: &Client, served: &'a Served, prefix: &'a str) -> Self {
        Self {
            api: Api::all_with(client.clone(), &served.rules),
            resource: &served.rules,
            prefix,
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The label that they have.
    pub fn selector(&self) -> String {
        self.key(UNHEALTHY)
    }

    /// It depends on all of the rule, so a rule is only ever created and deleted, and two replicas agree.
    pub fn name(
        &self,
        Rule {
            device,
            node,
            address,
        }: &Rule,
    ) -> String {
        let DeviceName {
            driver,
            pool,
            device,
        } = device;
        let hash = stable_hash(&format!(
            "{} {driver} {pool} {device} {node} {address}",
            self.prefix
        ));
        format!("node-health-{device}-{hash:016x}")
    }

    /// `None` if someone has changed it, so that it must be made again.
    pub fn read(&self, object: &RuleObject) -> Option<Rule> {
        let Selector {
            driver,
            pool,
            device,
        } = object.spec.device_selector.clone();
        let annotation = |name| object.annotations().get(&self.key(name));
        let rule = Rule {
            device: DeviceName {
                driver,
                pool,
                device,
            },
            node: annotation(NODE)?.into(),
            address: annotation(ADDRESS)?.parse().ok()?,
        };
        (self.name(&rule) == object.name_any()).then_some(rule)
    }

    pub async fn create(&self, rule: &Rule) -> kube::Result<()> {
        let DeviceName {
            driver,
            pool,
            device,
        } = rule.device.clone();
        let spec = RuleSpec {
            device_selector: Selector {
                driver,
                pool,
                device,
            },
            // Never NoExecute, which would evict the pods that have the device.
            taint: Taint {
                key: self.key(UNHEALTHY),
                effect: "NoSchedule".into(),
            },
        };
        let mut object = RuleObject::new(&self.name(rule), self.resource, spec);
        object.labels_mut().insert(self.selector(), "true".into());
        let annotations = [
            (NODE, rule.node.to_string()),
            (ADDRESS, rule.address.to_string()),
        ];
        object
            .annotations_mut()
            .extend(annotations.map(|(name, value)| (self.key(name), value)));
        unless(
            409,
            limited(self.api.create(&PostParams::default(), &object)).await,
        )
    }

    pub async fn delete(&self, name: &str) -> kube::Result<()> {
        unless(
            404,
            limited(self.api.delete(name, &DeleteParams::default())).await,
        )
    }
}

/// An answer with this code means that another replica was first.
fn unless<T>(code: u16, result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(()),
        result => result.map(drop),
    }
}

/// Deletes the rules of every Node, or of `only` one, and returns how many there were. An account that
/// may not list them, as under the first release's chart, cannot have made any.
pub async fn remove_all(client: &Client, prefix: &str, only: Option<&str>) -> kube::Result<usize> {
    let Some(served) = Served::find(client).await? else {
        return Ok(0);
    };
    let rules = Rules::new(client, &served, prefix);
    let mut objects = match limited(
        rules
            .api
            .list(&ListParams::default().labels(&rules.selector())),
    )
    .await
    {
        Err(kube::Error::Api(status)) if status.code == 403 => return Ok(0),
        list => list?.items,
    };
    objects.retain(|it| {
        only.is_none() || it.annotations().get(&rules.key(NODE)).map(String::as_str) == only
    });
    for object in &objects {
        rules.delete(&object.name_any()).await?;
    }
    Ok(objects.len())
}
