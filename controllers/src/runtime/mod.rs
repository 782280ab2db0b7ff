//! Stores and queues.
//!
//! kube's own `Controller` reads from a store that only a watch can fill, so it would not see its own
//! writes at once. These stores do, which is what keeps a lagging watch from doubling a Machine.

mod backoff;
mod cache;
mod decode;
mod error;
pub mod fence;
#[cfg(not(test))]
pub mod outside;
mod queue;
mod shared;
mod store;
mod watch;

pub use backoff::*;
pub use cache::{Change, Entry, Key, Stored, entry_meta};
pub use decode::{last_editor, parse};
pub use error::*;
pub use outside::now;
pub use queue::*;
pub use shared::Shared;
pub use store::*;
pub use watch::{STEADY, list_live};

#[cfg(test)]
pub use crate::simulation::outside;
