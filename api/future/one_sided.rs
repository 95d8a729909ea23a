//! Windows, and accesses to peers' windows, as futures.

use tickwire_components::remote::Verb;

use crate::progress::protocol::bufferless;
use crate::{
    Allow, AsyncHandle, Buffer, Error, Operation, Options, Payload, Peer, Refused, RemoteWindow,
    Window,
};

impl AsyncHandle {
    /// As [`Engine::open_window`](crate::Engine::open_window). If the thread has stopped, the
    /// refusal has no buffer. Dropping the future is like dropping the window.
    pub fn open_window(
        &self,
        buffer: Buffer,
        allow: Allow,
    ) -> impl Future<Output = Result<Window, Refused>> + use<> {
        let opened = self.with(move |engine| engine.open_window(buffer, allow));
        async { opened.await.map_err(|error| Refused { error, buffer: Payload::default() })? }
    }

    /// As [`Engine::close_window`](crate::Engine::close_window). Another engine's window stays open.
    pub fn close_window(&self, window: Window) -> Operation {
        self.defer(Payload::default(), |engine, buffer, token| {
            let closing = engine.close_window(window, token);
            closing.map_err(|foreign| Refused { error: foreign.into(), buffer })
        })
    }

    /// As [`Engine::put`](crate::Engine::put).
    pub fn put(
        &self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
    ) -> Operation {
        let window = window.clone();
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.put(&window, offset, buffer, token)
        })
    }

    /// As [`Engine::put_notify`](crate::Engine::put_notify).
    pub fn put_notify(
        &self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
        notification: impl Into<Options>,
    ) -> Operation {
        let (window, notification) = (window.clone(), notification.into());
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.put_notify(&window, offset, buffer, notification, token)
        })
    }

    /// As [`Engine::get`](crate::Engine::get).
    pub fn get(
        &self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Payload>,
    ) -> Operation {
        let window = window.clone();
        self.defer(buffer.into(), move |engine, buffer, token| {
            engine.get(&window, offset, buffer, token)
        })
    }

    /// As [`Engine::fetch_add`](crate::Engine::fetch_add).
    pub fn fetch_add(&self, window: &RemoteWindow, offset: usize, addend: u64) -> Operation {
        self.atomic(window, offset, Verb::FetchAdd(addend))
    }

    /// As [`Engine::swap`](crate::Engine::swap).
    pub fn swap(&self, window: &RemoteWindow, offset: usize, new: u64) -> Operation {
        self.atomic(window, offset, Verb::Swap(new))
    }

    /// As [`Engine::compare_swap`](crate::Engine::compare_swap).
    pub fn compare_swap(
        &self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Operation {
        self.atomic(window, offset, Verb::CompareSwap { expected, new })
    }

    /// As [`Engine::fence`](crate::Engine::fence). It acts in the order of the calls, awaited or not.
    pub fn fence(&self, peer: Peer) -> impl Future<Output = Result<(), Error>> + use<> {
        let fenced = self.with(move |engine| engine.fence(peer));
        async { fenced.await? }
    }

    /// As [`Engine::flush_windows`](crate::Engine::flush_windows).
    pub fn flush_windows(&self, peer: Peer) -> Operation {
        let post = bufferless(move |engine, token| engine.flush_windows(peer, token));
        self.defer(Payload::default(), post)
    }

    fn atomic(&self, window: &RemoteWindow, offset: usize, verb: Verb) -> Operation {
        let window = window.clone();
        let post = bufferless(move |engine, token| engine.atomic(&window, offset, verb, token));
        self.defer(Payload::default(), post)
    }
}
