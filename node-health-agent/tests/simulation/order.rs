//! The random events in which the agent learns things late, or in the wrong order.

use std::time::Duration;

use node_health_agent::{hub::catch_up, kubernetes::WATCH_SECONDS};
use node_health_core::signals::{Fact, Observation, pcie, topology};

use crate::{api::Connection, world::World};

impl World {
    /// The agent is paused, while links finish their training and a GPU its reset.
    pub fn freeze(&mut self) {
        let Some(deadline) = self.agent.as_ref().map(|it| it.engine.next_deadline()) else {
            return;
        };
        self.log("the agent is paused");
        self.backlog = Some(Vec::new());
        let end = self.now + Duration::from_secs(self.random.u64(1..90));
        while self.now < end {
            let trained = self.machine.ports.iter().filter_map(|port| port.trained_at);
            self.now = trained
                .fold(end.min(self.machine.next_sandboxes), Duration::min)
                .max(self.now);
            self.let_the_machine_run();
        }
        // Whichever task wakes first may send something before the rings are read.
        let (at, fact) = (self.moment(), Fact::Tick);
        let mut backlog = vec![Observation { at, fact }];
        backlog.extend(self.backlog.take().unwrap());
        let missed = deadline.filter(|deadline| *deadline <= at.boot);
        match missed {
            Some(deadline) => {
                self.reach("paused past a deadline");
                catch_up::order(&mut backlog, deadline, at);
            }
            None => backlog.rotate_left(1),
        }
        // The hub cannot tell a pause that ends just after a deadline from an ordinary late wake-up.
        let is_unnoticed = missed.is_some() && !matches!(backlog[0].fact, Fact::Paused);
        let silent = &mut self.machine.gpu_silent_since;
        let gpu_is_back = !is_unnoticed && silent.take().is_some();
        self.log("the agent goes on");
        for observation in backlog {
            self.observe(observation);
        }
        if gpu_is_back {
            self.send_from(topology::SENSOR, self.machine.answers());
        }
        let agent = self.agent.as_mut().unwrap();
        agent
            .working_since
            .values_mut()
            .for_each(|since| *since = self.now);
        self.api.disturbed_at = self.now;
        self.wait(Duration::from_secs(2));
    }

    /// A fatal error follows a `clear` that the agent has not read, or cannot remove.
    pub fn stale_clear(&mut self) {
        if self.working_since(pcie::SENSOR).is_none() {
            return;
        }
        self.api.keeps_clear = self.random.bool();
        if !self.api.keeps_clear {
            self.api.connection = Connection::Down;
        }
        self.log(format!(
            "clear is set, and cannot be removed: {}",
            self.api.keeps_clear
        ));
        self.api
            .annotate("clear", Some("PCIeFatalError".into()), self.moment().wall);
        self.knowledge.fatal = false;
        self.wait(Duration::from_secs(2));
        self.fatal_error();
        self.save();
        if self.random.bool() {
            self.restart();
        }
        (self.api.connection, self.api.disturbed_at) = (Connection::Up, self.now);
        self.reach("stale clear");
    }

    /// The watch goes deaf, and then an operator silences the node.
    pub fn deaf_watch(&mut self) {
        self.log("the watch goes deaf, and silence-until is set");
        // The client gives the server 5 s more to end the watch.
        let end = self.now + Duration::from_secs(u64::from(WATCH_SECONDS) + 5);
        if self.now >= self.api.deaf_until {
            self.api.deaf_until = end;
        }
        let now = self.moment().wall;
        let until = now + Duration::from_mins(self.pick(&[2, 10]));
        self.api
            .annotate("silence-until", Some(until.to_string()), now);
        self.api.silence = Some((self.now, until));
        self.reach("deaf watch");
    }
}
