//! Other tools' configs, translated into our own types. No I/O.

pub mod kops;
