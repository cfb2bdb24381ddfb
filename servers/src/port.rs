//! Loopback ports that stay free while their server is down.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the ports that the kernel gives to outgoing connections.
const RANGE: Range<u16> = 12_000..32_000;

/// A free TCP port on 127.0.0.1. No other `Port`, in any process, has the same number.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// Holding the UDP port of the same number claims it and leaves the TCP port to the server.
    _claim: UdpSocket,
}

impl Port {
    /// Picks a port.
    pub fn claim() -> Result<Self> {
        let claim = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim: claim })
        };
        (0..1000)
            .find_map(|_| claim(fastrand::u16(RANGE)))
            .with_context(|| format!("cannot listen on 127.0.0.1; free some ports in {RANGE:?}"))
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{self}")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(formatter)
    }
}
