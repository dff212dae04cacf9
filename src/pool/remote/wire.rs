//! The messages between a worker and the owner: 64-bit words. Each call has one reply, and a note has none.

use crate::error::{Error, ErrorKind};
use crate::layout::STATS_WORDS;
use crate::os::Span;
use crate::pool::engine::Ticket;
use crate::pool::source::Location;
use crate::pool::stock::Stale;
use crate::pool::token::Token;

/// The owner's first message, which carries the memfd, the worker's notifier and its spare words.
/// The number changes with the layout of any message.
pub(super) const GREETING: [u8; 16] = *b"millpond pool 4\0";
pub(super) const MAX_MESSAGE: usize = 1 + 8 * STATS_WORDS;

/// A request that may have to wait for room.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Demand {
    /// A new block for this many bytes.
    Take(usize),
    /// That the block of a lease hold `len` bytes. Its first `kept` bytes survive a move. `slot` names the
    /// word through which the worker would claim its spare.
    Resize { key: u64, len: usize, kept: usize, slot: Option<usize> },
}

#[derive(Clone, Copy)]
pub(super) enum Call {
    /// Answered by a grant, or by the one word of a ticket.
    Attempt {
        demand: Demand,
        ticket: Ticket,
        can_wait: bool,
    },
    /// Answered by a grant.
    Receive(Token),
    /// With the key of a lease.
    Delivered(u64),
    /// Its answer shows that the owner is running, and has dealt with every earlier note.
    Ping,
    RevokeTokens,
    Trim,
    Stats,
    Budget,
}

/// What a worker tells the owner without waiting. The numbers are the keys of leases.
#[derive(Clone, Copy)]
pub(super) enum Note {
    Cancel(Ticket),
    Shorten(u64, usize),
    Drop(u64),
}

/// A block for a worker.
pub(in crate::pool) struct Grant {
    pub(super) key: u64,
    pub(super) location: Location,
    pub(super) is_zeroing: bool,
    /// Whether the block's spare has been lent.
    pub(super) has_spare: bool,
    /// Of the block, and of a spare that is lent.
    pub(in crate::pool) stale: Stale,
}

pub(super) type Reply = Result<Vec<u64>, Error>;

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect()
}

impl Call {
    pub(super) fn encode(self) -> Vec<u8> {
        match self {
            Self::Attempt { demand: Demand::Take(len), ticket, can_wait } => {
                to_bytes(&[0, ticket.0, can_wait.into(), len as u64])
            }
            Self::Attempt { demand: Demand::Resize { key, len, kept, slot }, ticket, can_wait } => to_bytes(&[
                1,
                ticket.0,
                can_wait.into(),
                key,
                len as u64,
                kept as u64,
                slot.map_or(0, |slot| slot as u64 + 1),
            ]),
            Self::Receive(token) => to_bytes(&[3, token.masked_key, token.len]),
            Self::Delivered(key) => to_bytes(&[6, key]),
            Self::RevokeTokens => to_bytes(&[7]),
            Self::Trim => to_bytes(&[8]),
            Self::Stats => to_bytes(&[9]),
            Self::Budget => to_bytes(&[10]),
            Self::Ping => to_bytes(&[11]),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let attempt =
            |demand, ticket, can_wait| Self::Attempt { demand, ticket: Ticket(ticket), can_wait: can_wait != 0 };
        Some(match to_words(bytes)[..] {
            [0, ticket, can_wait, len] => attempt(Demand::Take(len as usize), ticket, can_wait),
            [1, ticket, can_wait, key, len, kept, slot] => {
                let slot = (slot as usize).checked_sub(1);
                attempt(Demand::Resize { key, len: len as usize, kept: kept as usize, slot }, ticket, can_wait)
            }
            [3, masked_key, len] => Self::Receive(Token { masked_key, len }),
            [6, key] => Self::Delivered(key),
            [7] => Self::RevokeTokens,
            [8] => Self::Trim,
            [9] => Self::Stats,
            [10] => Self::Budget,
            [11] => Self::Ping,
            _ => return None,
        })
    }
}

impl Note {
    pub(super) fn encode(self) -> Vec<u8> {
        match self {
            Self::Cancel(ticket) => to_bytes(&[2, ticket.0]),
            Self::Shorten(key, len) => to_bytes(&[4, key, len as u64]),
            Self::Drop(key) => to_bytes(&[5, key]),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match to_words(bytes)[..] {
            [2, ticket] => Self::Cancel(Ticket(ticket)),
            [4, key, len] => Self::Shorten(key, len as usize),
            [5, key] => Self::Drop(key),
            _ => return None,
        })
    }
}

/// The kinds of error that the owner's side can have. A reply's first byte counts them from 1.
const KINDS: [ErrorKind; 5] =
    [ErrorKind::Other, ErrorKind::OverBudget, ErrorKind::OutOfMemory, ErrorKind::InvalidToken, ErrorKind::Disconnected];

pub(super) fn encode_reply(reply: Reply) -> Vec<u8> {
    match reply {
        Ok(words) => [vec![0], to_bytes(&words)].concat(),
        Err(error) => {
            let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            [vec![kind as u8 + 1], error.to_string().into_bytes()].concat()
        }
    }
}

/// `None` for no reply at all.
pub(super) fn decode_reply(bytes: &[u8]) -> Option<Reply> {
    Some(match bytes.split_first()? {
        (0, words) => Ok(to_words(words)),
        (&kind, text) => Err(Error::new(*KINDS.get(usize::from(kind) - 1)?, String::from_utf8_lossy(text))),
    })
}

impl Grant {
    pub(super) fn encode(self) -> Vec<u64> {
        let Self { key, location: Location { region, span }, is_zeroing, has_spare, stale } = self;
        let ends = [region, span].into_iter().chain(stale.0).flat_map(|span| [span.start as u64, span.end as u64]);
        [key, is_zeroing.into(), has_spare.into()].into_iter().chain(ends).collect()
    }

    pub(super) fn decode(words: &[u64]) -> Option<Self> {
        let (&[key, is_zeroing, has_spare], ends) = words.split_first_chunk()?;
        let mut spans = ends.as_chunks().0.iter().map(|&[start, end]| Span::between(start as usize, end as usize));
        let (region, span) = (spans.next()?, spans.next()?);
        (span.overlap(region) == span).then(|| Self {
            key,
            location: Location { region, span },
            is_zeroing: is_zeroing != 0,
            has_spare: has_spare != 0,
            stale: Stale(spans.collect()),
        })
    }
}
