//! One page of a list.

use kube::core::{
    ListMeta,
    params::{ListParams, VersionMatch},
};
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
    /// Asks for the API server's cache, which is a moment behind. From etcd, a large list can take five times as long.
    pub fn cached(params: ListParams) -> ListParams {
        // With "0", the server would not split the list into pages.
        params.at("1").matching(VersionMatch::NotOlderThan)
    }

    /// What asks for the next page, if there is one.
    pub fn next(&self, this: ListParams) -> Option<ListParams> {
        self.metadata.continue_.as_ref().filter(|token| !token.is_empty()).map(|token| this.continue_token(token))
    }
}
