//! Stores and queues.
//!
//! kube's own `Controller` reads from a store that only a watch can fill, so it would not see its own
//! writes at once. These stores do, which is what keeps a lagging watch from doubling a Machine.

mod backoff;
mod cache;
mod error;
pub mod fence;
mod queue;
mod store;

pub use backoff::*;
pub use cache::{Change, Entry, Key, Stored, entry_meta};
pub use error::*;
pub use queue::*;
pub use store::*;
