//! The end of the progress thread, in good order or not.

use std::thread;

use tickwire::{Error, Job, Options, Progress, Source, Tag};

use crate::futures::block_on;
use crate::{LONG, WAIT_LIMIT, alone, config, hold, pair};

#[test]
fn every_waiter_gets_an_error_however_the_thread_ends() {
    let ends: [fn(Progress); 4] = [
        |progress| progress.close().unwrap(),
        |progress| drop(progress.into_engine().unwrap()),
        drop,
        |progress| {
            let result = progress.handle().with(|_| -> u8 { panic!("on purpose") });
            assert_eq!((result, progress.close()), (Err(Error::Stopped), Err(Error::Stopped)));
        },
    ];
    for end in ends {
        let (progress, me) = alone(&[]);
        let [mut receiver, mut prober, mut idler, mut late] = [(); 4].map(|()| progress.handle());
        let wire = progress.async_handle();
        let receive = receiver.recv(Source::Any, Tag(1), vec![0u8; 8], 0).unwrap();
        let future = wire.recv(Source::Any, Tag(1), vec![0u8; 8]);
        let waiters = [
            thread::spawn(move || receiver.wait(receive).unwrap().result.map(drop)),
            thread::spawn(move || prober.probe_blocking(Source::Any, Tag(1)).map(drop)),
            thread::spawn(move || idler.wait_completion(None).map(drop)),
            thread::spawn(move || block_on(future).result.map(drop)),
        ];
        end(progress);
        waiters
            .into_iter()
            .for_each(|waiter| assert_eq!(waiter.join().unwrap(), Err(Error::Stopped)));

        let refused = late.send(me, Tag(1), vec![5u8], 0).unwrap_err();
        assert_eq!((refused.error, refused.buffer.into_vec()), (Error::Stopped, Some(vec![5u8])));
        let done = block_on(wire.send(me, Tag(1), vec![6u8]));
        assert_eq!((done.result, done.buffer.into_vec()), (Err(Error::Stopped), Some(vec![6u8])));
        assert_eq!(block_on(wire.with(|_| ())), Err(Error::Stopped));
        assert_eq!(block_on(late.clone().event()).unwrap_err(), Error::Stopped);
    }
}

#[test]
fn commands_that_a_panic_left_in_the_ring_complete_with_their_buffers() {
    let (progress, me) = alone(&[("thread.ring", "4")]);
    let mut handle = progress.handle();
    let held = hold(&progress.async_handle(), || panic!("on purpose"));
    let sends: Vec<_> =
        (0..4u8).map(|byte| handle.send(me, Tag(1), vec![byte], 0).unwrap()).collect();
    let poster = thread::spawn(move || (handle.send_copy(me, Tag(1), &[4u8]), handle));
    drop(held);
    let (waited_for_room, mut handle) = poster.join().unwrap();
    assert_eq!(waited_for_room, Err(Error::Stopped));
    for (byte, done) in (0..4u8).zip(handle.wait_all(&sends).unwrap()) {
        assert_eq!((done.result, done.buffer.into_vec()), (Err(Error::Stopped), Some(vec![byte])));
    }
    assert!(handle.next_completion().is_none());
}

#[test]
fn a_close_delivers_what_was_posted_and_returns_every_buffer() {
    let ((progress, to_inline), (mut inline, to_driven)) = pair(&[]);
    let (mut handle, held) = (progress.handle(), hold(&progress.async_handle(), || ()));
    let receive = handle.recv(Source::Any, Tag(2), vec![9u8; 8], 0).unwrap();
    (0..1000u32).for_each(|number| handle.send_copy(to_inline, Tag(1), &[number]).unwrap());
    let send = handle.send(to_inline, Tag(1), vec![1u8; LONG], 0).unwrap();
    let closer = thread::spawn(move || progress.close());
    drop(held);

    let options = Options::new(Tag(1)).timeout(WAIT_LIMIT);
    for number in 0..1000u32 {
        let mut got = [0];
        inline.recv_blocking(to_driven, options, &mut got).unwrap();
        assert_eq!(got, [number]);
    }
    assert_eq!(inline.recv_blocking(to_driven, options, &mut vec![0u8; LONG]).unwrap().len, LONG);
    crate::until(|| (inline.tick(), closer.is_finished().then_some(())).1);
    closer.join().unwrap().unwrap();
    assert_eq!(handle.wait(send).unwrap().result.unwrap().len, LONG);
    let done = handle.wait(receive).unwrap();
    assert_eq!((done.result, done.buffer.into_vec()), (Err(Error::Stopped), Some(vec![9u8; 8])));
}

#[test]
fn a_job_lends_its_engine_to_a_thread_and_carries_on() {
    let mut job = Job::with_config(&config(&[])).unwrap();
    let me = job.peer(0);
    let (engine, ranks) = job.into_parts().unwrap();
    let progress = Progress::start(engine).unwrap();
    let mut handle = progress.handle();
    handle.recv(me, Tag(2), vec![0u8], 0).unwrap();
    handle.send_copy(me, Tag(1), &[7u8]).unwrap();

    let mut job = Job::from_parts(progress.into_engine().unwrap(), ranks).unwrap();
    let mut got = [0u8];
    job.recv_blocking(me, Tag(1), &mut got).unwrap();
    assert_eq!(got, [7]);
    assert!(job.next_completion().is_none());
    job.finish().unwrap();
}
