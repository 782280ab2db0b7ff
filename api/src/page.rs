//! One page of a list.

use kube::core::{ListMeta, params::ListParams};
use serde::Deserialize;
use serde_json::value::RawValue;

/// Its items stay text, so that one that cannot be decoded spoils no other.
#[derive(Deserialize)]
pub struct Page<'a> {
    pub metadata: ListMeta,
    #[serde(borrow)]
    pub items: Vec<&'a RawValue>,
}

impl Page<'_> {
    /// What asks for the next page, if there is one.
    pub fn next(&self, this: ListParams) -> Option<ListParams> {
        self.metadata.continue_.as_ref().filter(|token| !token.is_empty()).map(|token| this.continue_token(token))
    }
}
