//! What released versions stored.
