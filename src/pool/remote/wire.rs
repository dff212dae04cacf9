//! The messages between a worker and the owner: 64-bit words, one reply to each call.

use crate::error::{Error, ErrorKind};
use crate::layout::STATS_WORDS;
use crate::os::Span;
use crate::pool::engine::Ticket;
use crate::pool::source::Location;
use crate::pool::token::Token;

/// The owner's first message, which carries the memfd and the worker's notifier.
/// The number changes with the layout of any message.
pub(super) const GREETING: [u8; 16] = *b"millpond pool 3\0";
pub(super) const MAX_MESSAGE: usize = 1 + 8 * STATS_WORDS;

/// A request that may have to wait for room.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Demand {
    /// A new block for this many bytes.
    Take(usize),
    /// That the block of a lease hold `len` bytes. Its first `kept` bytes survive a move.
    Resize { key: u64, len: usize, kept: usize },
}

#[derive(Clone, Copy)]
pub(super) enum Call {
    /// Answered by a grant, or by the one word of a ticket.
    Attempt {
        demand: Demand,
        ticket: Ticket,
        can_wait: bool,
    },
    Cancel(Ticket),
    /// Answered by a grant.
    Receive(Token),
    /// These three name a lease by its key.
    Shorten(u64, usize),
    Drop(u64),
    Delivered(u64),
    RevokeTokens,
    Trim,
    Stats,
    Budget,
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
            Self::Attempt { demand: Demand::Resize { key, len, kept }, ticket, can_wait } => {
                to_bytes(&[1, ticket.0, can_wait.into(), key, len as u64, kept as u64])
            }
            Self::Cancel(ticket) => to_bytes(&[2, ticket.0]),
            Self::Receive(token) => to_bytes(&[3, token.masked_key, token.len]),
            Self::Shorten(key, len) => to_bytes(&[4, key, len as u64]),
            Self::Drop(key) => to_bytes(&[5, key]),
            Self::Delivered(key) => to_bytes(&[6, key]),
            Self::RevokeTokens => to_bytes(&[7]),
            Self::Trim => to_bytes(&[8]),
            Self::Stats => to_bytes(&[9]),
            Self::Budget => to_bytes(&[10]),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let attempt =
            |demand, ticket, can_wait| Self::Attempt { demand, ticket: Ticket(ticket), can_wait: can_wait != 0 };
        Some(match to_words(bytes)[..] {
            [0, ticket, can_wait, len] => attempt(Demand::Take(len as usize), ticket, can_wait),
            [1, ticket, can_wait, key, len, kept] => {
                attempt(Demand::Resize { key, len: len as usize, kept: kept as usize }, ticket, can_wait)
            }
            [2, ticket] => Self::Cancel(Ticket(ticket)),
            [3, masked_key, len] => Self::Receive(Token { masked_key, len }),
            [4, key, len] => Self::Shorten(key, len as usize),
            [5, key] => Self::Drop(key),
            [6, key] => Self::Delivered(key),
            [7] => Self::RevokeTokens,
            [8] => Self::Trim,
            [9] => Self::Stats,
            [10] => Self::Budget,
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

pub(super) fn encode_grant(key: u64, Location { region, span }: Location) -> Vec<u64> {
    vec![key, region.start as u64, region.end as u64, span.start as u64, span.end as u64]
}

pub(super) fn decode_grant(words: &[u64]) -> Option<(u64, Location)> {
    let &[key, region_start, region_end, start, end] = words else { return None };
    let region = Span::between(region_start as usize, region_end as usize);
    let span = Span::between(start as usize, end as usize);
    (span.overlap(region) == span).then_some((key, Location { region, span }))
}
