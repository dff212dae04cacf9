//! A token gives its own buffer once, to the owner or a worker, and no other bytes give any.

#![no_main]

use millpond::{ErrorKind, Pool, Token};
use std::sync::LazyLock;

/// The owner and a worker.
static POOLS: LazyLock<[Pool; 2]> = LazyLock::new(|| {
    let owner = Pool::builder().budget(4 << 20).shared().unwrap();
    let worker = Pool::connect(owner.address().unwrap()).unwrap();
    [owner, worker]
});

struct Sent {
    token: [u8; Token::LEN],
    contents: Vec<u8>,
    is_good: bool,
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut sent = Vec::<Sent>::new();
    for &[kind, which, ref noise @ ..] in bytes.as_chunks::<{ 2 + Token::LEN }>().0.iter().take(40) {
        let pool = &POOLS[usize::from(kind % 2)];
        let mut token = usize::from(which).checked_rem(sent.len()).map_or(*noise, |index| sent[index].token);
        match kind / 2 % 8 {
            0..=2 => {
                let contents = noise.repeat(usize::from(which) << (noise[0] % 6));
                let Ok(mut buffer) = pool.try_take(contents.len()) else { continue };
                buffer.copy_from_slice(&contents);
                let outcome = buffer.send(|made| {
                    token = made.to_bytes();
                    if noise[1] < 224 { Ok(()) } else { Err(std::io::Error::other("the channel is closed")) }
                });
                sent.push(Sent { token, contents, is_good: outcome.is_ok() });
                continue;
            }
            3 => {
                let good = sent.iter_mut().filter_map(|each| std::mem::take(&mut each.is_good).then_some(()));
                assert_eq!(pool.revoke_tokens().unwrap(), good.count());
                continue;
            }
            4 => token.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise),
            5 => token[usize::from(noise[0]) % Token::LEN] ^= noise[1],
            _ => {}
        }
        let expected = sent.iter_mut().find(|each| each.is_good && each.token == token);
        match (pool.receive(Token::from_bytes(token)), expected) {
            (Ok(buffer), Some(each)) => {
                assert!(*buffer == each.contents);
                each.is_good = false;
            }
            (Err(error), None) => assert_eq!(error.kind(), ErrorKind::InvalidToken),
            (outcome, _) => panic!("{outcome:?} for {token:?}"),
        }
    }
    POOLS[0].revoke_tokens().unwrap();
    assert_eq!(POOLS[1].stats().memory.current.live, 0);
});
