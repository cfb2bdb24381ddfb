//! A TCP proxy that fails as networks do.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use anyhow::Result;

use crate::Port;

/// Forwards a loopback port to another, until it is told to misbehave.
#[derive(Debug)]
pub struct Proxy {
    port: Port,
    link: Arc<Link>,
    listener: Mutex<Option<Listener>>,
}

impl Proxy {
    /// Starts forwarding to `target_port` on 127.0.0.1.
    pub fn start(target_port: u16) -> Result<Self> {
        let port = Port::claim()?;
        let link = Arc::new(Link { target_port: target_port.into(), ..Link::default() });
        let listener = Mutex::new(Some(Listener::open(&port, link.clone())?));
        Ok(Self { port, link, listener })
    }

    /// The port that clients connect to.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Leads new connections to another port, and drops the open ones.
    pub fn redirect(&self, target_port: u16) {
        self.link.target_port.store(target_port, Ordering::SeqCst);
        self.cut();
    }

    /// Drops every open connection. New ones are still served.
    pub fn cut(&self) {
        for socket in locked(&self.link.sockets).drain(..).filter_map(|socket| socket.upgrade()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Closes or opens the port. While it is closed, new connections are refused and open ones go on.
    ///
    /// # Panics
    ///
    /// If another program took the port while it was closed.
    pub fn refuse(&self, refuse: bool) {
        let mut listener = locked(&self.listener);
        if refuse {
            *listener = None;
        } else if listener.is_none() {
            *listener =
                Some(Listener::open(&self.port, self.link.clone()).expect("the proxy's port is free"));
        }
    }

    /// While frozen, connections open and stay open but nothing passes, not even a close. What was sent
    /// meanwhile arrives after the thaw.
    pub fn freeze(&self, freeze: bool) {
        *locked(&self.link.frozen) = freeze;
        self.link.thawed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse(true);
        self.cut();
        self.freeze(false);
    }
}

#[derive(Debug, Default)]
struct Link {
    target_port: AtomicU16,
    sockets: Mutex<Vec<Weak<TcpStream>>>,
    frozen: Mutex<bool>,
    thawed: Condvar,
}

impl Link {
    fn connect(self: &Arc<Self>, client: TcpStream) -> io::Result<()> {
        let server =
            Arc::new(TcpStream::connect((Ipv4Addr::LOCALHOST, self.target_port.load(Ordering::SeqCst)))?);
        let client = Arc::new(client);
        let mut sockets = locked(&self.sockets);
        sockets.retain(|socket| socket.strong_count() > 0);
        for (from, to) in [(client.clone(), server.clone()), (server, client)] {
            let _ = to.set_nodelay(true);
            sockets.push(Arc::downgrade(&from));
            let link = self.clone();
            thread::spawn(move || link.forward(&from, &to));
        }
        Ok(())
    }

    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            drop(self.thawed.wait_while(locked(&self.frozen), |frozen| *frozen));
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}

#[derive(Debug)]
struct Listener {
    address: SocketAddr,
    closing: Arc<AtomicBool>,
    accepting: Option<JoinHandle<()>>,
}

impl Listener {
    fn open(port: &Port, link: Arc<Link>) -> io::Result<Self> {
        let socket = TcpListener::bind(port.address())?;
        let address = socket.local_addr()?;
        let closing = Arc::new(AtomicBool::new(false));
        let closed = closing.clone();
        let accepting = thread::spawn(move || {
            for client in socket.incoming().take_while(|_| !closed.load(Ordering::SeqCst)).flatten() {
                // If the target is down, the client sees its connection closed.
                let _ = link.connect(client);
            }
        });
        Ok(Self { address, closing, accepting: Some(accepting) })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::SeqCst);
        // Only a connection wakes a blocked `accept`.
        let _ = TcpStream::connect(self.address);
        self.accepting.take().map(JoinHandle::join);
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
