//! An engine in simulated time, for tests. It plays the link sensor too, over a toy kernel.
//!
//! `use crate::sim::*` gives a test nearly all that it needs.

mod log;
mod pci;

use std::sync::Arc;

pub use node_health_api::{conditions::*, *};
pub use serde_json::{Value, json};

pub use self::pci::*;
use crate::engine::Engine;
pub use crate::{
    model::*,
    signals::{
        Config, Fact, NodeView, Observation, catalog, devlink, kmsg,
        link::{
            self, LinkAddress, LinkClass, LinkDescription, LinkFact, LinkIdentity, LinkInterest,
            LinkState, LinkSurvey, Speed,
        },
        pcie, rdma, sandbox,
        topology::{self, TopologyFact},
        transmit,
    },
};

pub const PCI0: &str = "0000:84:00.0";
pub const PCI1: &str = "0000:84:00.1";
pub const NONE: [&str; 0] = [];
pub const ETH0_DOWN: [&str; 1] = ["critical LinkDown 0000:84:00.0"];

/// A node with a dual-port NIC, `eth0` and `eth1`, both up.
pub fn node(config: Value) -> Sim {
    Sim::with_links(config, vec![nic("eth0", PCI0), nic("eth1", PCI1)])
}

pub struct Sim {
    pub engine: Engine,
    pub now: Moment,
    /// What a survey finds.
    pub kernel: LinkSurvey,
    /// Everything that the engine has put out so far.
    pub transitions: Vec<Transition>,
    pub requests: Vec<Arc<dyn Request>>,
    pub machine_id: &'static str,
    /// For the next start. [`Sim::configure`] also tells the running engine.
    pub config: Arc<Config>,
    boots: u32,
    next_index: u32,
}

impl Sim {
    /// A started engine with no links, an hour after boot. `config` is the config file as JSON.
    pub fn new(config: Value) -> Self {
        Self::with_links(config, Vec::new())
    }

    pub fn with_links(config: Value, links: Vec<LinkDescription>) -> Self {
        let boot = BootTime::default() + Span::mins(60);
        let mut sim = Self {
            engine: Engine::default(),
            now: Moment {
                boot,
                wall: "2026-01-01T00:00:00Z".parse().unwrap(),
            },
            kernel: LinkSurvey::default(),
            transitions: Vec::new(),
            requests: Vec::new(),
            machine_id: "one",
            config: parse(config),
            boots: 0,
            next_index: 0,
        };
        links.into_iter().for_each(|link| sim.add_unseen(link));
        sim.restart();
        sim
    }

    /// Tells the engine a fact, and answers its requests for a link survey.
    pub fn tell(&mut self, fact: impl Into<Fact>) -> Step {
        let fact = fact.into();
        let step = self.engine.step(&Observation { at: self.now, fact });
        self.transitions.extend(step.transitions.iter().cloned());
        self.requests.extend(step.requests.iter().cloned());
        if step
            .requests
            .iter()
            .any(|request| request.downcast::<LinkInterest>().is_some())
        {
            self.survey();
        }
        step
    }

    pub fn survey(&mut self) {
        self.pass(Span(std::time::Duration::from_nanos(1)));
        let survey = LinkSurvey {
            begun: self.now.boot,
            ..self.kernel.clone()
        };
        self.tell(Fact::Link(LinkFact::Survey(Arc::new(survey))));
    }

    /// Lets time pass with the agent running.
    pub fn wait(&mut self, span: Span) {
        let end = self.now.boot + span;
        while let Some(deadline) = self
            .engine
            .next_deadline()
            .filter(|deadline| *deadline <= end)
        {
            self.now = self.now.at(deadline.max(self.now.boot));
            self.tell(Fact::Tick);
        }
        self.now = self.now.at(end.max(self.now.boot));
    }

    /// Lets time pass with the agent stopped.
    pub fn pass(&mut self, span: Span) {
        self.now = self.now.at(self.now.boot + span);
    }

    /// Starts the agent anew from its saved state. Every sensor then says that it is active.
    pub fn restart(&mut self) {
        self.start();
        for sensor in catalog::sensors() {
            self.sensor(sensor, SensorState::Active);
        }
    }

    /// The same, but no sensor has reported yet.
    pub fn start(&mut self) {
        self.engine = serde_json::from_str(&serde_json::to_string(&self.engine).unwrap()).unwrap();
        let boot_id = format!("boot-{}", self.boots).into();
        self.tell(Fact::Started {
            boot_id,
            machine_id: Some(self.machine_id.into()),
            config: self.config.clone(),
        });
    }

    pub fn reboot(&mut self) {
        self.tell(Fact::Stopping);
        self.reset();
    }

    /// A reboot with no shutdown before it.
    pub fn reset(&mut self) {
        self.boots += 1;
        self.pass(Span::mins(5));
        self.now.boot = BootTime::default() + Span::secs(60);
        self.kernel
            .links
            .iter_mut()
            .for_each(|link| link.state.carrier_losses = 0);
        self.restart();
    }

    pub fn sensor(&mut self, sensor: &Sensor, state: SensorState) {
        self.tell(Fact::Sensor {
            sensor: sensor.name.into(),
            state,
            detail: "simulated".into(),
        });
    }

    pub fn configure(&mut self, config: Value) {
        self.config = parse(config);
        self.tell(Fact::Config(self.config.clone()));
    }

    pub fn command(&mut self, command: Command) -> Reply {
        self.tell(Fact::Command(command)).reply.unwrap()
    }

    pub fn clear(&mut self, id: &str) -> Reply {
        self.command(Command::Clear {
            id: id.into(),
            target: None,
        })
    }

    pub fn status(&self) -> Status {
        self.engine.status()
    }

    /// Each alert as "severity id target", sorted.
    pub fn alerts(&self) -> Vec<String> {
        let line = |alert: &Alert| format!("{} {} {}", alert.severity, alert.id, alert.target);
        let mut lines: Vec<_> = self.status().alerts.iter().map(line).collect();
        lines.sort();
        lines
    }

    pub fn alert(&self, id: &str) -> Option<Alert> {
        self.status()
            .alerts
            .into_iter()
            .find(|alert| alert.id == id)
    }

    /// The ids of all alerts that were ever raised, in order.
    pub fn ever_raised(&self) -> Vec<&str> {
        let raised = self
            .transitions
            .iter()
            .filter_map(|transition| match transition {
                Transition::Raised(alert) => Some(alert.id.as_str()),
                _ => None,
            });
        raised.collect()
    }

    pub fn condition(&self, kind: &ConditionType) -> ConditionStatus {
        self.status().condition(kind.name).unwrap().status
    }

    pub fn health(&self, device: &str) -> Health {
        self.status().device(device).unwrap().health
    }

    /// Why no alert has fired yet, for `explain`.
    pub fn why_not(&self) -> String {
        let pending = self.engine.pending(self.now.boot).into_iter();
        pending.map(|(_, why)| why).collect::<Vec<_>>().join("; ")
    }

    #[track_caller]
    pub fn assert_one(&self, severity: &str, id: &str, target: &str) {
        assert_eq!(self.alerts(), [format!("{severity} {id} {target}")]);
    }

    #[track_caller]
    pub fn assert_none(&self) {
        assert_eq!(self.alerts(), NONE);
    }

    /// The toy kernel's own record of a link. Changing it tells the engine nothing.
    pub fn link(&mut self, name: &str) -> &mut LinkDescription {
        self.kernel
            .links
            .iter_mut()
            .find(|link| link.state.name == name)
            .unwrap()
    }

    /// Changes a link as the kernel would, counting a loss, and sends the message.
    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut LinkState)) {
        let state = &mut self.link(name).state;
        let had_carrier = state.carrier;
        change(state);
        state.carrier &= state.admin_up;
        state.carrier_losses += u32::from(had_carrier && !state.carrier);
        let state = state.clone();
        self.tell(Fact::Link(LinkFact::State(state)));
    }

    pub fn pull(&mut self, name: &str) {
        self.change(name, |state| state.carrier = false);
    }

    pub fn plug(&mut self, name: &str) {
        self.change(name, |state| state.carrier = true);
    }

    pub fn add(&mut self, link: LinkDescription) {
        let name = link.state.name.clone();
        self.add_unseen(link);
        self.change(&name, |_| {});
    }

    fn add_unseen(&mut self, mut link: LinkDescription) {
        self.next_index += 1;
        link.state.address = LinkAddress::here(self.next_index);
        self.kernel.links.push(link);
    }

    /// Closes a link and takes it out of the node's namespace, as the kernel does.
    pub fn remove(&mut self, name: &str, moved_to: Option<LinkAddress>) -> LinkDescription {
        self.change(name, |state| state.admin_up = false);
        let link = self.link(name).clone();
        self.kernel.links.retain(|other| *other != link);
        let away = moved_to.map(|address| LinkState {
            address,
            ..link.state.clone()
        });
        self.kernel.away.extend(away);
        let address = link.state.address;
        self.tell(Fact::Link(LinkFact::Gone {
            address,
            name: name.into(),
            moved_to,
        }));
        link
    }
}

impl Default for Sim {
    fn default() -> Self {
        Self::new(json!({}))
    }
}

fn parse(config: Value) -> Arc<Config> {
    let config: Config = serde_json::from_value(config).unwrap();
    config.validate().unwrap();
    Arc::new(config)
}

/// A physical port that is up.
pub fn nic(name: &str, pci: &str) -> LinkDescription {
    let mut link = software(name, "mlx5_core");
    link.identity.class = LinkClass::Physical;
    link.identity.pci = Some(pci.parse().unwrap());
    link
}

/// A link of a kind such as `veth` or `bond`, that is up.
pub fn software(name: &str, kind: &str) -> LinkDescription {
    let class = if kind == "bond" {
        LinkClass::Bond
    } else {
        LinkClass::Virtual
    };
    LinkDescription {
        state: LinkState {
            address: LinkAddress::here(0),
            name: name.into(),
            admin_up: true,
            carrier: true,
            mtu: 1500,
            master: None,
            carrier_losses: 0,
        },
        identity: LinkIdentity::new(class, Some(kind.into())),
        speed: None,
    }
}
