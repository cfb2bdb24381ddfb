//! The fault tests rely on these servers to fail in the ways that they promise.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::Result;
use evenkeel_servers::{PgBouncer, Postgres, Proxy, Run};

fn psql(postgres: &Postgres, login: &str, sql: &str) -> Result<String> {
    Ok(postgres.program("psql").args(["-XAtq", "-d", login, "-c", sql]).run()?.trim().to_owned())
}

#[test]
fn postgres_checks_logins_directly_and_through_pgbouncer_and_recovers_from_a_crash() -> Result<()> {
    let mut postgres = Postgres::start_with(&[("ssl", "on")])?;
    psql(&postgres, "postgres", "CREATE ROLE ann LOGIN PASSWORD 'right'")?;
    psql(&postgres, "postgres", "CREATE DATABASE shop")?;
    let pgbouncer = PgBouncer::start(&postgres.url())?;
    for port in [postgres.port(), pgbouncer.port()] {
        let login = |password| format!("port={port} dbname=shop user=ann password={password}");
        assert_eq!(psql(&postgres, &login("right"), "SELECT current_user")?, "ann");
        let refusal = psql(&postgres, &login("wrong"), "SELECT 1").unwrap_err().to_string();
        assert!(refusal.contains("authentication failed"), "{refusal}");
    }

    psql(&postgres, "shop", "CREATE TABLE kept AS SELECT 1; CREATE UNLOGGED TABLE lost AS SELECT 1")?;
    postgres.stop();
    assert!(TcpStream::connect(("127.0.0.1", postgres.port())).is_err());
    postgres.resume()?;
    let verified = format!("dbname=shop sslmode=verify-full sslrootcert={}", postgres.ca_file().display());
    let counts = "SELECT (SELECT count(*) FROM kept), (SELECT count(*) FROM lost)";
    assert_eq!(psql(&postgres, &verified, counts)?, "1|0", "only a crash empties an unlogged table");
    Ok(())
}

#[test]
fn a_standby_follows_and_takes_writes_only_once_promoted() -> Result<()> {
    let primary = Postgres::start()?;
    let standby = primary.standby()?;
    psql(&primary, "postgres", "CREATE TABLE followed (n int)")?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while psql(&standby, "postgres", "TABLE followed").is_err() {
        assert!(Instant::now() < deadline, "the standby does not follow");
        thread::sleep(Duration::from_millis(20));
    }
    let write = || psql(&standby, "postgres", "INSERT INTO followed VALUES (1)");
    assert!(write().unwrap_err().to_string().contains("read-only"));
    standby.promote()?;
    write().map(drop)
}

#[test]
fn a_server_and_its_folder_go_when_their_owner_is_killed() -> Result<()> {
    // The owner is this same test, run again in a process of its own.
    if env::var_os("OWNER").is_some() {
        let postgres = Postgres::start()?;
        println!("\nstarted {} {}", postgres.port(), postgres.ca_file().display());
        return Ok(io::stdin().read_line(&mut String::new()).map(drop)?);
    }
    let mut owner = Command::new(env::current_exe()?)
        .args(["--nocapture", "when_their_owner_is_killed"])
        .env("OWNER", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(owner.stdout.take().unwrap()).lines().map_while(Result::ok);
    let started = lines.find_map(|line| Some(line.strip_prefix("started ")?.to_owned())).unwrap();
    let (port, file) = started.split_once(' ').unwrap();
    let (address, folder) = (format!("127.0.0.1:{port}"), PathBuf::from(file).with_file_name(""));
    assert!(TcpStream::connect(&address).is_ok() && folder.exists());

    owner.kill()?;
    owner.wait()?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while TcpStream::connect(&address).is_ok() || folder.exists() {
        assert!(Instant::now() < deadline, "the server or {} is still there", folder.display());
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

#[test]
fn the_proxy_freezes_refuses_and_cuts() -> Result<()> {
    let echo = TcpListener::bind("127.0.0.1:0")?;
    let proxy = Proxy::start(echo.local_addr()?.port())?;
    thread::spawn(move || {
        for socket in echo.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &socket, &mut &socket));
        }
    });
    let connect = || TcpStream::connect(("127.0.0.1", proxy.port()));
    let round_trip =
        |mut socket: &TcpStream| socket.write_all(b"x").and_then(|()| socket.read_exact(&mut [0]));
    let mut socket = connect()?;
    round_trip(&socket)?;

    proxy.freeze(true);
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    assert_eq!(round_trip(&socket).unwrap_err().kind(), ErrorKind::WouldBlock);
    socket.set_read_timeout(Some(Duration::from_secs(60)))?;
    proxy.freeze(false);
    socket.read_exact(&mut [0])?;

    proxy.refuse(true);
    assert_eq!(connect().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    round_trip(&socket)?;
    proxy.refuse(false);

    proxy.cut();
    assert_eq!(socket.read(&mut [0])?, 0);
    round_trip(&connect()?)?;
    Ok(())
}
