//! Reads the manual's samples, so that the tests can compile and run them.

use std::{fs, path::Path};

include!("pages.rs");
