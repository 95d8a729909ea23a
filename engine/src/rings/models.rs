//! Loom's checks of the shipped rings, wake-ups, waker registration and shutdown. `.ci/loom` runs them.
//!
//! A lost wake-up leaves a thread parked, which loom reports as a deadlock.

use std::task::{Poll, Wake, Waker};

use loom::sync::Condvar;
use loom::thread;

use super::{Front, Mailbox, Sleeper, promise, ring};
use crate::cache::Apart;
use crate::progress::{Client, Service, line};
use crate::sync::{Arc, Mutex, lock};

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(check);
}

/// Stands for an eventfd, a parked thread or an executor.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Wake for Bell {
    fn wake(self: std::sync::Arc<Self>) {
        *lock(&self.0) = true;
        self.1.notify_one();
    }
}

impl Bell {
    fn with_waker() -> (std::sync::Arc<Self>, Waker) {
        let bell = std::sync::Arc::new(Self::default());
        (bell.clone(), bell.into())
    }

    fn wait(&self) {
        let mut rung = lock(&self.0);
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

/// Sleeps unless `has_work` once the sleeper has registered, as both ends of a line do.
fn sleep_unless(sleeper: &Sleeper, has_work: impl FnOnce() -> bool) {
    let (bell, waker) = Bell::with_waker();
    sleeper.register(&waker);
    if !has_work() {
        bell.wait();
    }
    sleeper.withdraw();
}

/// Waits as a handle does.
fn block<T>(
    client: &mut Client<u32, u32>,
    mut done: impl FnMut(&mut Client<u32, u32>) -> Option<T>,
) -> T {
    loop {
        if let Some(value) = done(client) {
            return value;
        }
        let (bell, waker) = Bell::with_waker();
        client.sleeper().register(&waker);
        if let Some(value) = done(client) {
            return value;
        }
        bell.wait();
    }
}

/// Serves as the progress thread does, until the client has gone, and returns the commands.
fn serve(thread: &Sleeper, mut service: Service<u32, u32>) -> Vec<u32> {
    let mut served = Vec::new();
    loop {
        served.extend(std::iter::from_fn(|| service.front().map(Front::take)));
        service.flush();
        if service.is_finished() {
            return served;
        }
        sleep_unless(thread, || service.has_work());
    }
}

#[test]
fn loom_a_ring_delivers_each_entry_once_across_laps() {
    model(|| {
        let (mut producer, mut consumer) = ring::<u32>(2);
        let producer = thread::spawn(move || {
            for value in 0..4 {
                while !producer.has_room() {
                    thread::yield_now();
                }
                producer.push(value + 10, || value);
            }
        });
        for value in 0..3 {
            while consumer.is_empty() {
                thread::yield_now();
            }
            assert_eq!(consumer.pop(), Some((value + 10, value)));
            consumer.release();
        }
        // Whichever end goes last drops the entry that is left.
        drop(consumer);
        producer.join().unwrap();
    });
}

#[test]
fn loom_a_ring_delivers_staged_entries_in_place() {
    model(|| {
        let (mut producer, mut consumer) = ring::<u32>(2);
        let producer = thread::spawn(move || {
            for batch in [0..2, 2..3] {
                for value in batch {
                    while !producer.has_room() {
                        thread::yield_now();
                    }
                    producer.stage(0, || value);
                }
                producer.publish();
            }
        });
        let mut taken = Vec::new();
        while taken.len() < 3 {
            if let Some(front) = consumer.front() {
                assert_eq!(*front, taken.len() as u32);
                taken.push(front.take());
            }
            consumer.release();
            thread::yield_now();
        }
        assert_eq!(taken, [0, 1, 2]);
        producer.join().unwrap();
    });
}

#[test]
fn loom_commands_wake_the_thread_and_room_wakes_the_handle() {
    model(|| {
        let sleeper = Arc::new(Apart(Sleeper::seldom()));
        let (mut client, service) = line(1, sleeper.clone());
        let thread = thread::spawn(move || serve(&sleeper, service));
        for command in 0..2 {
            block(&mut client, |client| client.has_room().then_some(()));
            client.send(0, || command);
        }
        drop(client);
        assert_eq!(thread.join().unwrap(), [0, 1]);
    });
}

#[test]
fn loom_completions_wake_the_handle_and_room_wakes_the_thread() {
    model(|| {
        let sleeper = Arc::new(Apart(Sleeper::seldom()));
        let (mut client, mut service) = line(1, sleeper.clone());
        let thread = thread::spawn(move || {
            (0..2).for_each(|reply| service.reply(0, reply));
            serve(&sleeper, service)
        });
        for reply in 0..2 {
            assert_eq!(block(&mut client, Client::receive), (0, reply));
        }
        drop(client);
        thread.join().unwrap();
    });
}

#[test]
fn loom_shutdown_wakes_the_handle_and_accounts_for_each_command_once() {
    model(|| {
        let (mut client, mut service) = line::<u32, u32>(2, Arc::new(Apart(Sleeper::seldom())));
        let thread = thread::spawn(move || {
            if let Some((label, command)) =
                service.front().map(|front| (front.label(), front.take()))
            {
                (0..3).for_each(|_| service.reply(label, command));
            }
        });
        for command in 0..2 {
            assert!(client.has_room());
            client.send(command, || command);
        }
        block(&mut client, |client| client.is_closed().then_some(()));
        let remains = client.remains().expect("a closed line has remains");
        match remains.replies[..] {
            [] => assert_eq!(remains.commands, [(0, 0), (1, 1)]),
            _ => assert_eq!((remains.replies, remains.commands), (vec![(0, 0); 3], vec![(1, 1)])),
        }
        thread.join().unwrap();
    });
}

#[test]
fn loom_an_errand_is_run_or_refused_and_wakes_the_thread() {
    model(|| {
        let shared = Arc::new((Mailbox::default(), Sleeper::seldom()));
        let theirs = shared.clone();
        let thread = thread::spawn(move || {
            let (errands, sleeper) = &*theirs;
            while !errands.has_mail() {
                sleep_unless(sleeper, || errands.has_mail());
            }
            [errands.collect(), errands.close()].concat()
        });
        let (errands, sleeper) = &*shared;
        let refused =
            (0..2).filter_map(|errand| errands.post(errand).map(|()| sleeper.wake()).err());
        let refused: Vec<u32> = refused.collect();
        assert_eq!([thread.join().unwrap(), refused].concat(), [0, 1]);
    });
}

#[test]
fn loom_the_latest_waker_hears_of_a_promise_kept_or_broken() {
    for value in [Some(7), None] {
        model(move || {
            let (giver, mut taker) = promise::<u32>();
            let thread = thread::spawn(move || value.map(|value| giver.give(value)));
            // The future is polled by one task, and then moves to another.
            let mut answer = taker.poll(Waker::noop());
            while answer.is_pending() {
                let (bell, waker) = Bell::with_waker();
                answer = taker.poll(&waker);
                if answer.is_pending() {
                    bell.wait();
                }
            }
            assert_eq!(answer, Poll::Ready(value));
            thread.join().unwrap();
        });
    }
}
