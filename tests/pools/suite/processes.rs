//! Pools across `fork` and `exec`.

use crate::support::{Kind, MIB, Source, Task, any_len, cases, eventually, pattern, refusal};
use millpond::{Buffer, ErrorKind, Host, Pool, Token};
use std::io::{PipeReader, Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub const ADDRESS_VARIABLE: &str = "POOL_TEST_ADDRESS";
const SHARED: &[Source] = &[Source::Shared, Source::SharedPinned];

cases! {
    forked_workers_fill_batches_under_one_budget: SHARED,
    a_spawned_worker_receives_and_sends: SHARED,
    a_token_outlives_its_sender_and_can_be_revoked: SHARED,
    bad_tokens_are_errors: &[Source::Shared, Source::Worker],
    a_failed_delivery_gives_the_buffer_back: &[Source::Shared, Source::Worker],
    killed_workers_lose_no_byte: SHARED,
    a_worker_that_is_killed_while_its_child_lives_loses_nothing: &[Source::Shared],
    workers_outlive_the_owner_without_a_hang: &[Source::Shared],
    a_task_in_a_worker_does_not_wait_for_a_stopped_owner: &[Source::Shared],
    timeouts_hold_while_the_owner_is_stopped: &[Source::Shared],
    drops_and_small_appends_do_not_wait_for_a_stopped_owner: &[Source::Shared],
    a_limit_on_files_is_kept_without_a_signal: &[Source::Shared, Source::Pinned],
    a_program_of_pools_alone_runs_no_constructor: &[Source::Host],
    only_a_shared_pool_sends_and_connects: &[Source::Host],
    a_child_of_a_busy_parent_has_a_pool: &[Source::Host, Source::Shared],
}

pub struct Child(libc::pid_t);

/// The child ends with `_exit`, so it drops nothing that it has inherited.
pub fn fork(body: impl FnOnce()) -> Child {
    // SAFETY: glibc's allocator works in the child, and so must the pools.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: the call takes no pointers.
        unsafe { libc::alarm(60) };
        let has_failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(has_failed.into()) };
    }
    assert!(child > 0);
    Child(child)
}

impl Child {
    fn status(self) -> i32 {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        status
    }

    pub fn join(self) {
        assert_eq!(self.status(), 0);
    }

    fn kill(self) {
        // SAFETY: the process is our child, and has not been waited for.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        assert_eq!(self.status(), libc::SIGKILL);
    }
}

/// A buffer whose contents follow from its length.
fn batch(pool: &Pool, len: usize) -> Buffer {
    Host::filled(pool, len, len as u64)
}

fn check(batch: &Buffer) {
    Host::check(batch, batch.len() as u64);
}

fn send(buffer: Buffer, mut channel: impl Write) {
    buffer.send(|token| channel.write_all(&token.to_bytes()).and_then(|()| channel.flush())).unwrap();
}

fn next_token(mut channel: impl Read) -> Option<Token> {
    let mut bytes = [0; Token::LEN];
    channel.read_exact(&mut bytes).ok().map(|()| Token::from_bytes(bytes))
}

fn token_of(buffer: Buffer) -> Token {
    buffer.send(Ok::<_, millpond::Error>).unwrap()
}

fn wait_for_end(mut reader: &PipeReader) {
    assert_eq!(reader.read(&mut [0]).unwrap(), 0);
}

fn forked_workers_fill_batches_under_one_budget(source: Source) {
    let (pool, (reader, writer)) = (Host::with_budget(source, 16 * MIB), std::io::pipe().unwrap());
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..100).for_each(|_| send(batch(&pool, any_len(&mut random, 8 * MIB)), &writer));
    };
    let workers = [1, 2, 3].map(|seed| fork(|| work(seed)));
    drop(writer);
    eventually("a worker waits", || pool.stats().waits > 0);
    let batches = std::iter::from_fn(|| next_token(&reader)).map(|token| check(&pool.receive(token).unwrap()));
    assert_eq!(batches.count(), 300);
    workers.into_iter().for_each(Child::join);
    assert!(source.is_pinned() || pool.stats().memory.peak.committed <= 16 * MIB);
    assert!(
        std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
            .all(|file| { !file.file_name().to_string_lossy().contains("millpond") })
    );
}

/// Answers each batch with one that is a byte longer.
pub fn spawned_worker(address: &str) {
    let pool = Pool::connect(address).unwrap();
    while let Some(token) = next_token(std::io::stdin()) {
        let received = pool.receive(token).unwrap();
        check(&received);
        send(batch(&pool, received.len() + 1), std::io::stdout());
    }
}

fn a_spawned_worker_receives_and_sends(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(ADDRESS_VARIABLE, pool.address().unwrap()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut worker = command.spawn().unwrap();
    for len in [0, 100, 5000, 3 * MIB, 20 * MIB] {
        send(batch(&pool, len), worker.stdin.as_ref().unwrap());
        let answer = pool.receive(next_token(worker.stdout.as_mut().unwrap()).unwrap()).unwrap();
        assert_eq!(answer.len(), len + 1);
        check(&answer);
    }
    assert!(worker.wait().unwrap().success());
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn a_token_outlives_its_sender_and_can_be_revoked(source: Source) {
    let (pool, (reader, writer)) = (Host::open(source, Pool::builder()), std::io::pipe().unwrap());
    fork(|| {
        (0..2).for_each(|_| send(batch(&pool, MIB), &writer));
        std::mem::forget(batch(&pool, 4 * MIB));
    })
    .join();
    eventually("what the worker held is back", || pool.stats().memory.current.live == 2 * MIB);
    let received = pool.receive(next_token(&reader).unwrap()).unwrap();
    assert_eq!(pool.revoke_tokens().unwrap(), 1);
    refusal(pool.receive(next_token(&reader).unwrap()), ErrorKind::InvalidToken);
    pool.trim();
    check(&received);
    assert_eq!(pool.stats().memory.current.live, MIB);
}

fn bad_tokens_are_errors(source: Source) {
    let (pool, other) = (Host::open(source, Pool::builder()), Host::open(source, Pool::builder()));
    let (token, _foreign) = (token_of(batch(&pool, 5000)), token_of(batch(&other, 5000)));
    for bit in 0..8 * Token::LEN {
        let mut bytes = token.to_bytes();
        bytes[bit / 8] ^= 1 << (bit % 8);
        refusal(pool.receive(Token::from_bytes(bytes)), ErrorKind::InvalidToken);
    }
    refusal(pool.receive(Token::from_bytes([0; _])), ErrorKind::InvalidToken);
    refusal(other.receive(token), ErrorKind::InvalidToken);
    let received = pool.receive(token).unwrap();
    refusal(pool.receive(token), ErrorKind::InvalidToken);
    // The same block, sent on.
    let second = token_of(received);
    refusal(pool.receive(token), ErrorKind::InvalidToken);
    check(&pool.receive(second).unwrap());
}

fn a_failed_delivery_gives_the_buffer_back(source: Source) {
    let (pool, mut leaked) = (Host::open(source, Pool::builder()), None);
    let failed = batch(&pool, MIB).send(|token| {
        leaked = Some(token);
        Err::<(), _>(std::io::Error::from(std::io::ErrorKind::BrokenPipe))
    });
    assert_eq!(failed.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    refusal(pool.receive(leaked.unwrap()), ErrorKind::InvalidToken);
    let buffer = batch(&pool, MIB);
    assert!(std::panic::catch_unwind(|| buffer.send(|_| -> std::io::Result<()> { panic!("on purpose") })).is_err());
    assert_eq!(pool.stats().memory.current.live, 0);

    // A receiver that is faster than the failure keeps the buffer.
    let mut received = None;
    let deliver = |token| {
        received = pool.receive(token).ok();
        Err::<(), _>(std::io::Error::other("too late"))
    };
    batch(&pool, MIB).send(deliver).unwrap_err();
    pool.trim();
    check(&received.unwrap());
}

fn killed_workers_lose_no_byte(source: Source) {
    let budget = 8 * MIB;
    let (pool, (reader, writer)) = (Host::with_budget(source, budget), std::io::pipe().unwrap());
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let mut held = pool.take_timeout(any_len(&mut random, 2 * MIB), Duration::from_millis(1)).ok();
            held = held.filter(|_| random.bool()).map(|held| held.send(|token| pool.receive(token)).unwrap());
            send(batch(&pool, any_len(&mut random, 2 * MIB)), &writer);
            drop(held);
        }
    };
    let received = std::thread::scope(|scope| {
        let consumer = scope.spawn(|| {
            let tokens = std::iter::from_fn(|| next_token(&reader)).take_while(|token| token.to_bytes() != [0; _]);
            let results = tokens.map(|token| pool.receive(token).map(|batch| check(&batch)));
            results
                .filter(|result| result.as_ref().inspect_err(|e| assert_eq!(e.kind(), ErrorKind::InvalidToken)).is_ok())
                .count()
        });
        let mut random = fastrand::Rng::with_seed(5);
        let mut workers: Vec<_> = (0..3).map(|seed| fork(|| work(seed))).collect();
        for seed in 3..200 {
            std::thread::sleep(Duration::from_micros(any_len(&mut random, 30_000) as u64));
            workers.swap_remove(random.usize(..3)).kill();
            workers.push(fork(|| work(seed)));
        }
        workers.into_iter().for_each(Child::kill);
        (&writer).write_all(&[0; Token::LEN]).unwrap();
        consumer.join().unwrap()
    });
    assert!(received > 50, "{received}");
    assert_eq!(pool.take_timeout(budget, Duration::from_secs(20)).unwrap().len(), budget);
}

fn a_worker_that_is_killed_while_its_child_lives_loses_nothing(source: Source) {
    let (pool, (reader, writer)) = (Host::with_budget(source, MIB), std::io::pipe().unwrap());
    let (mut writer, (mut ready, mut is_ready)) = (Some(writer), std::io::pipe().unwrap());
    let worker = fork(|| {
        drop(writer.take());
        let _held = pool.take(MIB).unwrap();
        fork(|| {
            is_ready.write_all(&[1]).unwrap();
            wait_for_end(&reader);
        })
        .join();
    });
    ready.read_exact(&mut [0]).unwrap();
    worker.kill();
    pool.take_timeout(MIB, Duration::from_secs(20)).unwrap();
}

fn workers_outlive_the_owner_without_a_hang(_: Source) {
    for is_killed in [false, true] {
        let ((mut reports, reporter), (orders, commander)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let mut commander = Some(commander);
        let owner = fork(|| {
            drop(commander.take());
            let pool = Pool::builder().budget(4 * MIB).shared().unwrap();
            // Each later worker inherits the owner's ends of the earlier ones' connections.
            for waits in 1..=2 {
                fork(|| {
                    let held = pool.try_take(3 * MIB).ok().map(|mut held| (held.fill(9), held).1);
                    refusal(pool.take(2 * MIB), ErrorKind::Disconnected);
                    std::thread::sleep(Duration::from_millis(100));
                    assert!(held.iter().flat_map(|held| held.iter()).all(|&byte| byte == 9));
                    assert_eq!((pool.trim(), pool.stats().hits), (0, 0));
                    refusal(Pool::connect(pool.address().unwrap()), ErrorKind::Disconnected);
                    (&reporter).write_all(b"w").unwrap();
                });
                eventually("the worker waits", || pool.stats().waits == waits);
            }
            (&reporter).write_all(b"o").unwrap();
            wait_for_end(&orders);
        });
        drop(reporter);
        reports.read_exact(&mut [0]).unwrap();
        if is_killed {
            owner.kill()
        } else {
            (drop(commander), owner.join()).1
        }
        assert_eq!(std::io::read_to_string(reports).unwrap(), "ww");
    }
}

/// Runs `body` while this process's parent, which the test has forked, is stopped.
fn while_the_owner_is_stopped<T>(body: impl FnOnce() -> T) -> T {
    let parent = procfs::process::Process::new(std::os::unix::process::parent_id() as i32).unwrap();
    // SAFETY: the call takes no pointers.
    let signal = |signal| unsafe { libc::kill(parent.pid, signal) };
    signal(libc::SIGSTOP);
    eventually("the owner has stopped", || {
        parent.tasks().unwrap().flatten().all(|task| task.stat().unwrap().state == 'T')
    });
    let result = body();
    signal(libc::SIGCONT);
    result
}

fn a_task_in_a_worker_does_not_wait_for_a_stopped_owner(source: Source) {
    in_a_worker_of_a_forked_owner(source, MIB, |pool| {
        // Before the worker's first call, and again before a later one.
        for _ in 0..2 {
            let second = while_the_owner_is_stopped(|| {
                drop(Task::pending(pool.take_async(MIB)));
                Task::pending(pool.take_async(MIB))
            });
            second.finish().unwrap();
        }
        assert_eq!(pool.stats().memory.current.live, 0);
    });
}

fn timeouts_hold_while_the_owner_is_stopped(source: Source) {
    const SHORT: Duration = Duration::from_millis(10);
    in_a_worker_of_a_forked_owner(source, 8 * MIB, |pool| {
        let time_out = |len| {
            assert!(refusal(pool.take_timeout(len, SHORT), ErrorKind::TimedOut).contains("has not answered"));
        };
        // Before the greeting, and then with a late grant and a late place in the queue.
        while_the_owner_is_stopped(|| time_out(MIB));
        let (mut buffer, _neighbour) = (batch(pool, MIB), batch(pool, MIB));
        for len in [MIB, 8 * MIB] {
            while_the_owner_is_stopped(|| time_out(len));
            assert_eq!(pool.budget().map(|budget| (budget.room, budget.waiting)), Some((6 * MIB, 0)));
        }
        while_the_owner_is_stopped(|| drop(Task::pending(buffer.reserve_async(MIB))));
        pool.stats();
        while_the_owner_is_stopped(|| refusal(buffer.reserve_timeout(MIB, SHORT), ErrorKind::TimedOut));
        pool.trim();
        assert_eq!(buffer.len(), MIB);
        check(&buffer);
        // Behind another thread's call, which has no limit.
        std::thread::scope(|scope| {
            while_the_owner_is_stopped(|| {
                scope.spawn(|| pool.take(MIB).unwrap());
                std::thread::sleep(SHORT);
                refusal(pool.try_take(MIB), ErrorKind::Full);
            });
        });
        assert_eq!(pool.budget().unwrap().room, 6 * MIB);
    });
}

fn drops_and_small_appends_do_not_wait_for_a_stopped_owner(source: Source) {
    in_a_worker_of_a_forked_owner(source, 32 * MIB, |pool| {
        // Far more than the socket has room to tell of.
        let many: Vec<_> = (0..3000).map(|_| pool.take(100).unwrap()).collect();
        let (mut cut, mut growing, contents) = (batch(pool, MIB), pool.take(4 * MIB).unwrap(), pattern(5 * MIB, 1));
        let waiting = Task::pending(pool.take_async(32 * MIB));
        eventually("the request waits", || pool.budget().unwrap().waiting == 1);
        while_the_owner_is_stopped(|| {
            drop((many, waiting));
            cut.truncate(MIB / 2);
            drop(cut.freeze());
        });
        // No later call is needed to carry the news.
        eventually("the owner has heard", || {
            Pool::connect(pool.address().unwrap()).unwrap().budget().unwrap().room == 28 * MIB
        });

        growing.clear();
        let (head, rest) = contents.split_at(4 * MIB + 1);
        growing.extend_from_slice(head).unwrap();
        while_the_owner_is_stopped(|| rest.chunks(100).for_each(|piece| growing.extend_from_slice(piece).unwrap()));
        assert_eq!(pool.stats().memory.current.live, 5 * MIB);
        pool.take(27 * MIB).unwrap().fill(0xff);
        assert!(*growing == *contents);
    });
}

fn a_limit_on_files_is_kept_without_a_signal(source: Source) {
    let limit_files = |bytes: usize| {
        let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
        // SAFETY: `limit` is valid for reading.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
    };
    limit_files(64 * MIB);
    let pool = Host::open(source, Pool::builder());
    let (mut small, large) = (batch(&pool, 4096), batch(&pool, 16 * MIB));
    assert!(refusal(pool.take(64 * MIB), ErrorKind::OutOfMemory).contains("ulimit -f"));
    refusal(small.reserve(64 * MIB), ErrorKind::OutOfMemory);
    [small, large].iter().for_each(check);
    limit_files(0);
    refusal(Host::open(source, Pool::builder()).take(4096), ErrorKind::OutOfMemory);
}

/// Fails if `work` has not ended within 30 seconds.
fn in_a_worker_of_a_forked_owner(source: Source, budget: usize, work: impl FnOnce(&Pool)) {
    let owner = fork(|| {
        let pool = Host::open(source, Pool::builder().budget(budget).idle_time(Duration::MAX));
        fork(|| work(&pool)).join();
    });
    let has_ended = || procfs::process::Process::new(owner.0).unwrap().stat().unwrap().state == 'Z';
    let deadline = Instant::now() + Duration::from_secs(30);
    while !has_ended() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    // A stopped process ignores its alarm, and would be left behind.
    if !has_ended() {
        owner.kill();
        panic!("the worker waited for the owner");
    }
    owner.join();
}

/// The heap's constructor would report the mistaken variable before `main`. The first pool does.
fn a_program_of_pools_alone_runs_no_constructor(_: Source) {
    let complaints = |arguments: &[&str]| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env_clear().env("MILLPOND_IDLE_MS", "soon").args(arguments);
        command.envs(arguments.is_empty().then_some((crate::CASE_VARIABLE, "Host::a_budget_of_zero_is_refused")));
        let output = command.output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap().matches("MILLPOND_IDLE_MS").count()
    };
    assert_eq!((complaints(&["--list"]), complaints(&[])), (0, 1));
}

fn only_a_shared_pool_sends_and_connects(_: Source) {
    let pool = Pool::builder().host().unwrap();
    assert_eq!(pool.address(), None);
    refusal(pool.take(100).unwrap().send(Ok), ErrorKind::InvalidInput);
    refusal(pool.receive(Token::from_bytes([1; _])), ErrorKind::InvalidInput);
    assert_eq!(pool.stats().memory.current.live, 0);
    for address in ["", "millpond-0-0", "millpond-\0", &"millpond-".repeat(50)] {
        assert!(refusal(Pool::connect(address), ErrorKind::Disconnected).contains("no process"));
    }
}

fn a_child_of_a_busy_parent_has_a_pool(source: Source) {
    let pool = Host::with_budget(source, 16 * MIB);
    let mut inherited = Some([100, MIB].map(|len| batch(&pool, len)));
    let is_done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(std::sync::atomic::Ordering::Relaxed) {
                drop([100, 2 * MIB].map(|len| pool.take(len).unwrap()));
                pool.trim();
            }
        });
        for _ in 0..100 {
            fork(|| {
                let [mut small, large] = inherited.take().unwrap();
                check(&large);
                refusal(small.resize(MIB), ErrorKind::InvalidInput);
                drop((small, large));
                let own = [100, MIB].map(|len| Host::filled(&pool, len, 1));
                fork(|| check(&batch(&pool, 100))).join();
                own.iter().for_each(|buffer| Host::check(buffer, 1));
            })
            .join();
        }
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
    });
    inherited.iter().flatten().for_each(check);
}
