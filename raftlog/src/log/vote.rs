//! The vote file. It exists from the log's creation on, so its absence is damage, never "no vote".

use bytes::{Buf, BufMut};

use crate::{DataDir, Error, Format, Result, Vote};

pub(super) const NAME: &str = "vote";
const FORMAT: Format = Format { magic: *b"RLOGVOTE", version: 1 };
const VOTE_BYTES: usize = 17;

pub(super) fn store(dir: &DataDir, vote: Option<Vote>) -> Result<()> {
    let mut payload = Vec::new();
    if let Some(vote) = vote {
        payload.put_u64_le(vote.term);
        payload.put_u64_le(vote.candidate);
        payload.put_u8(vote.won.into());
    }
    dir.store(NAME, FORMAT, &payload)
}

pub(super) fn load(dir: &DataDir) -> Result<Option<Vote>> {
    let path = dir.path(NAME);
    let Some(mut payload) = dir.load(NAME, FORMAT)? else {
        let needed_for = "without it this node could vote twice in one election".to_owned();
        return Err(Error::Missing { path, needed_for });
    };
    match payload.len() {
        0 => Ok(None),
        VOTE_BYTES => {
            let term = payload.get_u64_le();
            let candidate = payload.get_u64_le();
            Ok(Some(Vote { term, candidate, won: payload.get_u8() != 0 }))
        }
        _ => Err(Error::damaged(&path, 0, "it does not hold a vote")),
    }
}
