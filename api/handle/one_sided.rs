//! Windows, and accesses to peers' windows, through a handle.

use tickwire_components::memory::WORD;
use tickwire_components::remote::Verb;
use tickwire_components::tables::losses::Tally;
use tickwire_components::window::{AllowExt, WindowKeyExt};
use tickwire_engine::address::AddressExt;
use zerocopy::IntoBytes;

use crate::engine::one_sided::{fillable, notification_envelope};
use crate::engine::post::within;
use crate::progress::protocol::{CARRIES_COPY, bufferless};
use crate::{
    Allow, Buffer, Engine, Error, ForeignWindow, Handle, Options, Payload, Peer, Plain, Refused,
    RemoteWindow, Request, Window,
};

impl Handle {
    /// As [`Engine::open_window`].
    pub fn open_window(&mut self, buffer: Buffer, allow: Allow) -> Result<Window, Refused> {
        if let Err(error) = self.make_room() {
            return Err(Refused { error, buffer: buffer.into() });
        }
        let opened = self.with(move |engine| engine.open_window(buffer, allow));
        opened.unwrap_or_else(|error| Err(Refused { error, buffer: Payload::default() }))
    }

    /// As [`Engine::close_window`]. If the thread has stopped, the completion says so.
    pub fn close_window(&mut self, window: Window, token: u64) -> Result<Request, ForeignWindow> {
        if window.key.owner() != self.hub.address.identity() {
            return Err(ForeignWindow(window));
        }
        let posted =
            self.post_at_desk(token, |_, engine, token| Ok(engine.close_window(window, token)?));
        Ok(posted.unwrap_or_else(|error| self.ledger.fail_at_once(token, error)))
    }

    /// As [`Engine::put`].
    pub fn put(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        let checked = permitted(window, Verb::Write, offset, buffer.len());
        self.access(checked, window, buffer, token, move |engine, window, buffer, token| {
            engine.put(window, offset, buffer, token)
        })
    }

    /// As [`Engine::put_copy`], but the copy is made on the heap. A failure that only the engine
    /// can see shows in the next flush.
    pub fn put_copy<T: Plain>(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        data: &[T],
    ) -> Result<(), Error> {
        let len = size_of_val(data);
        within(len, self.copy_limit())?;
        permitted(window, Verb::Write, offset, len)?;
        self.admit(Some(window.peer))?;
        let (window, bytes) = (window.clone(), data.as_bytes().to_vec());
        self.run_labelled(CARRIES_COPY, move |server, desk| {
            let (desk, engine) = server.at(desk);
            let put = |engine: &mut Engine| engine.put_copy(&window, offset, &bytes);
            if let Err(error) = desk.insist(engine, put) {
                desk.lose(engine, window.peer, Tally { accesses: 1, ..Tally::default() }, error);
            }
        })
    }

    /// As [`Engine::put_notify`].
    pub fn put_notify(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        notification: impl Into<Options>,
        token: u64,
    ) -> Result<Request, Refused> {
        let (buffer, notification) = (buffer.into(), notification.into());
        let checked = notification_envelope(window, notification).and(permitted(
            window,
            Verb::Write,
            offset,
            buffer.len(),
        ));
        self.access(checked, window, buffer, token, move |engine, window, buffer, token| {
            engine.put_notify(window, offset, buffer, notification, token)
        })
    }

    /// As [`Engine::get`].
    pub fn get(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        token: u64,
    ) -> Result<Request, Refused> {
        let buffer = buffer.into();
        let checked = fillable(&buffer).and(permitted(window, Verb::Read, offset, buffer.len()));
        self.access(checked, window, buffer, token, move |engine, window, buffer, token| {
            engine.get(window, offset, buffer, token)
        })
    }

    /// As [`Engine::fetch_add`].
    pub fn fetch_add(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        addend: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::FetchAdd(addend), token)
    }

    /// As [`Engine::swap`].
    pub fn swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        new: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::Swap(new), token)
    }

    /// As [`Engine::compare_swap`].
    pub fn compare_swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
        token: u64,
    ) -> Result<Request, Error> {
        self.atomic(window, offset, Verb::CompareSwap { expected, new }, token)
    }

    /// As [`Engine::fence`]. It also parts those accesses of other handles that the thread takes
    /// before and after it.
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        if let Err(error @ Error::PeerGone(..)) = self.check_bars(peer) {
            return Err(error);
        }
        // It fails only for a peer that has gone, as will the accesses after it.
        self.run(move |server, _| _ = server.engine.fence(peer))
    }

    /// As [`Engine::flush_windows`].
    pub fn flush_windows(&mut self, peer: Peer, token: u64) -> Result<Request, Error> {
        self.post_at_desk(token, move |_, engine, token| engine.flush_windows(peer, token))
    }

    /// Has the thread post an access, unless its arguments were found to be bad.
    fn access(
        &mut self,
        checked: Result<(), Error>,
        window: &RemoteWindow,
        buffer: Payload,
        token: u64,
        post: impl Fn(&mut Engine, &RemoteWindow, Payload, u64) -> Result<Request, Refused>
        + Send
        + 'static,
    ) -> Result<Request, Refused> {
        if let Err(error) = checked {
            return Err(Refused { error, buffer });
        }
        let window = window.clone();
        self.defer(Some(window.peer), buffer, token, move |engine, buffer, token| {
            post(engine, &window, buffer, token)
        })
    }

    fn atomic(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        token: u64,
    ) -> Result<Request, Error> {
        permitted(window, verb, offset, WORD)?;
        let (peer, window) = (window.peer, window.clone());
        let post = bufferless(move |engine, token| engine.atomic(&window, offset, verb, token));
        Ok(self.defer(Some(peer), Payload::default(), token, post)?)
    }
}

/// Checks an access against its window's key.
fn permitted(window: &RemoteWindow, verb: Verb, offset: usize, len: usize) -> Result<(), Error> {
    let key = window.key();
    key.allows().check(key.size(), verb, (offset, len))?;
    Ok(())
}
