//! Listings come in pages, and each page has a token that asks for the next.
//!
//! A token names the last item of its page, so a node remembers nothing between pages, and any node
//! can serve the next one.

use raftlog_proto::Failure;
use raftlog_runtime::error::Error;

const DEFAULT_PAGE_SIZE: usize = 1000;
const MAX_PAGE_SIZE: usize = 10_000;

/// One page of any listing.
pub struct Listing<T> {
    pub items: Vec<T>,
    /// Asks for the next page. Empty after the last.
    pub next_page_token: String,
}

impl<T> Listing<T> {
    /// Takes one page from `items`, which must begin after the previous page.
    pub(crate) fn take(
        mut items: impl Iterator<Item = T>,
        page_size: u32,
        token_of: impl Fn(&T) -> String,
    ) -> Self {
        let page: Vec<T> = items.by_ref().take(items_per_page(page_size)).collect();
        let has_more = items.next().is_some();
        let next_page_token = page.last().filter(|_| has_more).map(token_of).unwrap_or_default();
        Self { items: page, next_page_token }
    }
}

/// A `page_size` of zero asks for the default.
pub(crate) fn items_per_page(page_size: u32) -> usize {
    if page_size == 0 { DEFAULT_PAGE_SIZE } else { MAX_PAGE_SIZE.min(page_size as usize) }
}

pub(crate) fn bad_page_token() -> Error {
    Failure::invalid("page_token", "is not one that this call has returned").into()
}
