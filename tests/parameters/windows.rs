//! `window.*` on shared memory, where they decide whether an access ends within its call.

use tickwire::{Allow, Denial, Engine, Error, RemoteWindow, Request, Window};

use crate::duo::{Duo, Parameters};

/// The receiver has a window of 64 zeros.
fn open(parameters: Parameters) -> (Duo, Window, RemoteWindow) {
    let mut duo = Duo::shm(parameters);
    let memory = duo.receiver.allocate(64).unwrap();
    let window = duo.receiver.open_window(memory, Allow::ALL).unwrap();
    window.write(0, &[0u64; 8]).unwrap();
    let remote = RemoteWindow::new(duo.to, window.key().clone());
    (duo, window, remote)
}

fn has_ended(engine: &mut Engine, request: Request) -> bool {
    engine.test(request).unwrap().is_some_and(|done| done.result.is_ok())
}

#[test]
fn short_accesses_need_no_tick_unless_they_go_as_messages() {
    for (parameters, expected) in [
        (&[][..], [true; 3]),
        (&[("window.put_threshold", "9")], [false, true, true]),
        (&[("window.get_threshold", "9")], [true, false, true]),
        (&[("window.native", "false")], [false; 3]),
    ] {
        let ended = [0, 1, 2].map(|kind| {
            let (mut duo, _window, remote) = open(parameters);
            let request = match kind {
                0 => duo.sender.put(&remote, 0, vec![1u64], 0).unwrap(),
                1 => duo.sender.get(&remote, 0, vec![1u64], 0).unwrap(),
                _ => duo.sender.swap(&remote, 0, 1, 0).unwrap(),
            };
            has_ended(&mut duo.sender, request)
        });
        assert_eq!(ended, expected, "{parameters:?}");
    }
}

#[test]
fn an_access_that_could_end_at_once_still_waits_behind_a_fence() {
    let (mut duo, _window, remote) = open(&[("window.put_threshold", "9")]);
    duo.sender.put_copy(&remote, 0, &[7u64]).unwrap();
    duo.sender.tick();
    duo.sender.fence(duo.to).unwrap();
    let add = duo.sender.fetch_add(&remote, 0, 1, 0).unwrap();
    assert_eq!(duo.until(|duo| duo.sender.test(add).unwrap()).fetched(), Ok(7));
}

#[test]
fn a_caller_who_spins_on_a_word_still_ticks() {
    let (mut duo, window, remote) = open(&[]);
    let before = duo.sender.counters().ticks;
    for earlier in 0..1000 {
        let add = duo.sender.fetch_add(&remote, 0, 1, 0).unwrap();
        assert_eq!(duo.sender.wait(add).unwrap().fetched(), Ok(earlier));
    }
    assert!((3..20).contains(&(duo.sender.counters().ticks - before)));

    duo.receiver.close_window(window, 0).unwrap();
    let late = duo.sender.fetch_add(&remote, 0, 1, 0).unwrap();
    assert_eq!(duo.sender.wait(late).unwrap().fetched(), Err(Error::Denied(Denial::Closed)));
}
