//! Three sites on two networks. A site has a switch on each, with a link to every other site's.
//!
//! The drill itself and Kafka are a fourth site, on the application network only.

use std::{fmt::Write as _, fs, net::Ipv4Addr, process::Command};

use anyhow::{Context, Result};
use evenkeel_servers::Run;

use super::{node::Node, recipe};

pub(super) const OUTSIDE: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Site {
    One,
    Two,
    Remote,
    Outside,
}

impl Site {
    pub(super) const THREE: [Self; 3] = [Self::One, Self::Two, Self::Remote];
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Net {
    Application,
    Replication,
}

impl Net {
    const BOTH: [Self; 2] = [Self::Application, Self::Replication];

    /// As in the recipe's host names.
    fn name(self) -> &'static str {
        if self == Self::Application { "app" } else { "repl" }
    }

    fn sites(self) -> impl Iterator<Item = Site> {
        Site::THREE.into_iter().chain((self == Self::Application).then_some(Site::Outside))
    }

    fn switch(self, site: Site) -> String {
        format!("{}-{}", self.name(), site as u8)
    }

    /// The port of one site's switch that leads to another's.
    fn port(self, from: Site, to: Site) -> String {
        format!("{}-{}", self.switch(from), to as u8)
    }
}

pub(super) fn build() -> Result<()> {
    let hosts = fs::read_to_string(recipe("hosts"))?;
    let address = |node: Node, net: Net| {
        let name = format!(" {}-{}", node.name, net.name());
        let address = hosts.lines().find_map(|line| line.strip_suffix(&name)?.parse::<Ipv4Addr>().ok());
        address.with_context(|| format!("the recipe's hosts lack{name}"))
    };
    let mut wiring = String::from("link set dev lo up\n");
    for node in Node::ALL {
        writeln!(wiring, "netns add {}", node.name)?;
    }
    for net in Net::BOTH {
        for site in net.sites() {
            writeln!(wiring, "link add name {} up type bridge", net.switch(site))?;
            for other in net.sites().filter(|other| *other < site) {
                writeln!(
                    wiring,
                    "link add name {} type veth peer name {}",
                    net.port(site, other),
                    net.port(other, site)
                )?;
                for (from, to) in [(site, other), (other, site)] {
                    writeln!(wiring, "link set dev {} master {} up", net.port(from, to), net.switch(from))?;
                    // Nothing passes from one link to another, so there are no loops and no detours.
                    writeln!(wiring, "link set dev {} type bridge_slave isolated on", net.port(from, to))?;
                }
            }
        }
        for node in Node::ALL {
            let (plug, card) = (format!("{}-{}", node.name, net.name()), net.name());
            writeln!(wiring, "link add name {plug} type veth peer name {card} netns {}", node.name)?;
            writeln!(wiring, "link set dev {plug} master {} up", net.switch(node.site))?;
        }
    }
    ip(None, &wiring)?;

    for net in Net::BOTH {
        let mut members = Vec::new();
        for node in Node::ALL {
            members.push((Some(node.name), net.name().to_owned(), address(node, net)?));
        }
        if net == Net::Application {
            members.push((None, net.switch(Site::Outside), OUTSIDE));
        }
        let mac = |address: &Ipv4Addr| {
            address.octets().iter().fold("02:00".to_owned(), |mac, octet| format!("{mac}:{octet:02x}"))
        };
        for (namespace, card, own) in &members {
            let mut setup = format!(
                "link set dev lo up\nlink set dev {card} address {} up\naddress add {own}/16 dev {card}\n",
                mac(own)
            );
            // A failed ARP would tell the sender that its peer is gone. Between real sites, nothing does.
            for (.., peer) in members.iter().filter(|(.., peer)| peer != own) {
                writeln!(setup, "neighbor add {peer} lladdr {} dev {card} nud permanent", mac(peer))?;
            }
            ip(*namespace, &setup)?;
        }
    }
    Ok(())
}

pub(super) fn cut(net: Net, links: &[(Site, Site)]) -> Result<()> {
    set_ports(links.iter().map(|(from, to)| net.port(*from, *to)), "down")
}

/// Cuts every link of these sites.
pub(super) fn isolate(sites: &[Site]) -> Result<()> {
    set_ports(ports_of(sites), "down")
}

pub(super) fn mend() -> Result<()> {
    set_ports(ports_of(&Site::THREE), "up")
}

fn ports_of(sites: &[Site]) -> impl Iterator<Item = String> {
    let switches = Net::BOTH.into_iter().flat_map(|net| sites.iter().map(move |site| (net, *site)));
    switches.flat_map(|(net, site)| {
        net.sites().filter(move |other| *other != site).map(move |other| net.port(site, other))
    })
}

fn set_ports(ports: impl Iterator<Item = String>, state: &str) -> Result<()> {
    ip(None, &ports.map(|port| format!("link set dev {port} {state}\n")).collect::<String>())
}

fn ip(namespace: Option<&str>, commands: &str) -> Result<()> {
    let batch = tempfile::NamedTempFile::new()?;
    fs::write(&batch, commands)?;
    let mut ip = Command::new("ip");
    ip.args(namespace.iter().flat_map(|name| ["-netns", name]))
        .arg("-batch")
        .arg(batch.path())
        .run()
        .map(drop)
}
