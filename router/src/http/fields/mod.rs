//! The request fields that the APIs share, and the check for those that no route reads.

pub mod adapter;
pub mod controls;
mod foreign;
pub mod response_format;
pub mod unknown;
