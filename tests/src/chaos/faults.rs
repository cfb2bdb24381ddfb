//! What can happen to the processes, the servers and the network.

use std::time::Duration;

use evenkeel_servers::{Kafka, MySql, Postgres, Proxy};
use tokio::{task::block_in_place, time::sleep};

use crate::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillRelay,
    KillConsumer,
    PauseRelay,
    PauseConsumer,
    CutConnections,
    FreezeNetwork,
    RestartDatabase,
    RestartBroker,
    RecreateTopic,
    /// Kafka's retention passes the consumer.
    ExpireRecords,
    RestoreConsumer,
    /// Kafka no longer has what the restored database needs.
    RestorePastRetention,
}

impl Fault {
    pub const KILLS: [Self; 2] = [Self::KillRelay, Self::KillConsumer];
    pub const OF_PROCESSES: [Self; 4] =
        [Self::KillRelay, Self::KillConsumer, Self::PauseRelay, Self::PauseConsumer];
    pub const OF_THE_REST: [Self; 4] =
        [Self::CutConnections, Self::FreezeNetwork, Self::RestartDatabase, Self::RestartBroker];
    pub const LOSSES: [Self; 4] =
        [Self::RecreateTopic, Self::ExpireRecords, Self::RestoreConsumer, Self::RestorePastRetention];
}

/// A server that can be crashed and started again.
pub trait Restart {
    fn crash_and_recover(&mut self);
}

macro_rules! restart {
    ($($server:ty),*) => {$(
        impl Restart for $server {
            fn crash_and_recover(&mut self) {
                self.stop();
                self.resume().unwrap();
            }
        }
    )*};
}

restart!(Postgres, MySql, Kafka);

pub(super) struct Stage<'s> {
    pub(super) relays: [Process; 2],
    pub(super) consumers: [Process; 2],
    pub(super) proxy: Option<Proxy>,
    pub(super) servers: Option<[&'s mut dyn Restart; 2]>,
}

impl Stage<'_> {
    pub(super) fn assert_running(&mut self) {
        for process in self.relays.iter_mut().chain(&mut self.consumers) {
            assert!(!process.has_ended(), "a process ended by itself");
        }
    }

    pub(super) async fn stop_consumers(&mut self) {
        for consumer in &mut self.consumers {
            // One that has only just been started does not handle the signal yet, and dies of it.
            consumer.signal("TERM");
        }
        for consumer in &mut self.consumers {
            consumer.exit().await;
        }
    }

    pub(super) fn start_consumers(&mut self) {
        self.consumers.iter_mut().for_each(Process::start_again);
    }

    pub(super) async fn inflict(&mut self, fault: Fault, random: &mut fastrand::Rng) {
        self.assert_running();
        // Often past the lease of 2 s and the group's session of 3 s.
        let (length, chosen) = (Duration::from_millis(random.u64(500..4500)), random.usize(..2));
        let victim = match fault {
            Fault::KillRelay | Fault::PauseRelay => {
                self.relays.iter_mut().max_by_key(|relay| last_led(relay)).unwrap()
            }
            _ => &mut self.consumers[chosen],
        };
        match fault {
            Fault::KillRelay | Fault::KillConsumer => {
                victim.kill().await;
                victim.start_again();
            }
            Fault::PauseRelay | Fault::PauseConsumer => {
                victim.signal("STOP");
                sleep(length).await;
                victim.signal("CONT");
            }
            Fault::CutConnections => self.proxy.as_ref().unwrap().cut(),
            Fault::FreezeNetwork => {
                self.proxy.as_ref().unwrap().freeze(true);
                sleep(length).await;
                self.proxy.as_ref().unwrap().freeze(false);
            }
            Fault::RestartDatabase | Fault::RestartBroker => {
                let server = &mut self.servers.as_mut().unwrap()[usize::from(fault == Fault::RestartBroker)];
                block_in_place(|| server.crash_and_recover());
            }
            loss => unreachable!("{loss:?} needs the writers"),
        }
    }
}

/// The log line of its latest election, which begins with the time.
fn last_led(relay: &Process) -> Option<String> {
    relay.log().lines().rfind(|line| line.contains("the relay leads")).map(String::from)
}
