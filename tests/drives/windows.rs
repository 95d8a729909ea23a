//! One-sided operations through handles and futures.

use tickwire::{Allow, Error, Options, RemoteWindow, Tag};

use crate::futures::block_on;
use crate::{WAIT_LIMIT, alone, pair};

#[test]
fn a_handle_has_every_access() {
    let ((progress, owner), (mut inline, to_driven)) = pair(&[("peer.max_queued", "2")]);
    let memory = inline.allocate(64).unwrap();
    let window = inline.open_window(memory, Allow::ALL).unwrap();
    let (mut handle, remote) = (progress.handle(), RemoteWindow::new(owner, window.key().clone()));
    let notified = std::thread::spawn(move || {
        let options = Options::new(Tag(1)).timeout(WAIT_LIMIT);
        inline.recv_blocking(to_driven, options, &mut [0u64; 2]).map(|_| inline)
    });
    macro_rules! done {
        ($call:ident($($argument:expr),*)) => {{
            let request = crate::until(|| handle.$call($($argument,)* 0).ok());
            handle.wait(request).unwrap()
        }};
    }
    done!(put(&remote, 0, vec![1u64, 2])).result.unwrap();
    for value in 0..100u64 {
        crate::until(|| handle.put_copy(&remote, 16, &[value]).ok());
        handle.fence(owner).unwrap();
    }
    done!(flush_windows(owner)).result.unwrap();
    assert_eq!(done!(fetch_add(&remote, 0, 10)).fetched(), Ok(1));
    assert_eq!(done!(swap(&remote, 8, 20)).fetched(), Ok(2));
    assert_eq!(done!(compare_swap(&remote, 16, 99, 30)).fetched(), Ok(99));
    assert_eq!(done!(get(&remote, 0, vec![0u64; 3])).buffer.into_vec(), Some(vec![11u64, 20, 30]));

    let outside = handle.put_copy(&remote, 64, &[1u8]).unwrap_err();
    let refused = handle.put(&remote, 64, vec![1u8], 0).unwrap_err();
    assert_eq!((refused.error, refused.buffer.into_vec()), (outside, Some(vec![1u8])));
    done!(put_notify(&remote, 24, vec![40u64], Tag(1))).result.unwrap();
    let _inline = notified.join().unwrap().unwrap();
    assert_eq!(window.load(24), Ok(40));
    assert!(handle.close_window(window, 0).is_err());
}

#[test]
fn futures_have_every_access() {
    let (progress, me) = alone(&[]);
    let (mut handle, wire) = (progress.handle(), progress.async_handle());
    let [window, spare, last] = [(); 3].map(|()| {
        let memory = handle.allocate(64).unwrap();
        handle.open_window(memory, Allow::ALL).unwrap()
    });
    let remote = RemoteWindow::new(me, window.key().clone());
    block_on(async {
        let put = wire.put(&remote, 0, vec![1u64, 2, 3]);
        wire.fence(me).await?;
        assert_eq!(wire.fetch_add(&remote, 0, 10).await.fetched()?, 1);
        assert_eq!(wire.swap(&remote, 8, 20).await.fetched()?, 2);
        assert_eq!(wire.compare_swap(&remote, 16, 3, 30).await.fetched()?, 3);
        let notify = wire.put_notify(&remote, 24, vec![40u64], Tag(1));
        wire.recv(me, Tag(1), vec![0u64; 2]).await.result?;
        put.await.result.and(notify.await.result).and(wire.flush_windows(me).await.result)?;
        let got = wire.get(&remote, 0, vec![0u64; 4]).await;
        assert_eq!(got.buffer.into_vec(), Some(vec![11u64, 20, 30, 40]));
        assert_eq!(wire.close_window(window).await.buffer.len(), 64);
        Ok::<(), Error>(())
    })
    .unwrap();

    let closing = handle.close_window(spare, 0).unwrap();
    assert_eq!(handle.wait(closing).unwrap().buffer.len(), 64);
    progress.close().unwrap();
    let closing = handle.close_window(last, 0).unwrap();
    assert_eq!(handle.wait(closing).unwrap().result, Err(Error::Stopped));
}
