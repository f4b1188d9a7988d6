//! Tests of the binary from outside. They need neither root nor any installed program, work under
//! `--root`, and talk only to servers of their own on loopback.

mod clouds;
mod config_forms;
mod downloads;
mod support;
