//! The comparison, through its public API, on real files, databases and sockets.

mod apis;
mod databases;
mod files;
mod fixture;
mod limits;
mod matching;
mod model;
mod statements;
