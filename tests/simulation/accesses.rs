//! The one-sided calls of an engine's application.

use std::time::Duration;

use tickwire::{Error, Peer, RemoteWindow};

use crate::actor::{Actor, Purpose, payload};
use crate::history::History;
use crate::program::{Memory, Verb};

impl Actor {
    /// Makes an access to the last window that `peer`, engine `owner`, opened.
    pub fn access(
        &mut self,
        history: &mut History,
        (owner, peer): (usize, Peer),
        (verb, len): (Verb, usize),
        timeout: Option<Duration>,
    ) {
        let windows = &mut history.windows;
        let len = if verb == Verb::PutCopy { len.min(self.engine.copy_limit()) } else { len };
        let Some(record) = windows.latest(owner) else { return };
        let Some(access) = windows.plan((self.index, peer), record, (verb, len)) else { return };
        let attach = || RemoteWindow::new(peer, windows.records[record].key.clone());
        let remote = self.remotes.entry((peer, record)).or_insert_with(attach).clone();
        let remote = &timeout.into_iter().fold(remote, RemoteWindow::timeout);

        let (engine, at, token) = (&mut self.engine, access.range.start, self.tokens);
        let result = match verb {
            Verb::PutCopy => {
                let result = engine.put_copy(remote, at, &access.bytes);
                return windows.accesses.extend(self.accepted(result).map(|()| access));
            }
            Verb::Put(memory) => engine
                .put(remote, at, payload(access.bytes.clone(), memory), token)
                .map_err(Error::from),
            Verb::Get => {
                let memory = [Memory::Heap, Memory::Region, Memory::Vectored][token as usize % 3];
                engine.get(remote, at, payload(vec![0; len], memory), token).map_err(Error::from)
            }
            Verb::FetchAdd => engine.fetch_add(remote, at, access.word(), token),
            Verb::Swap => engine.swap(remote, at, access.word(), token),
            Verb::CompareSwap => engine.compare_swap(remote, at, 0, access.word(), token),
        };
        let fences = self.fences.get(&peer).copied().unwrap_or(0);
        let purpose = Purpose::Access { access: windows.accesses.len(), peer, fences };
        if self.posted(result, purpose, timeout) {
            windows.accesses.push(access);
        }
    }

    pub fn fence(&mut self, peer: Peer) {
        let result = self.engine.fence(peer);
        if self.accepted(result).is_some() {
            *self.fences.entry(peer).or_default() += 1;
        }
    }

    /// Checks that every access to a peer from before its last `fences` fences has ended.
    pub fn check_fences(&self, to: Peer, passed: u32) {
        let overtaken = self.open.values().find(|open| {
            matches!(open.purpose, Purpose::Access { peer, fences, .. } if peer == to && fences < passed)
        });
        assert!(overtaken.is_none(), "an access passed the fence behind {overtaken:?}");
    }

    pub fn flush_windows(&mut self, history: &History, peer: Peer) {
        let (result, accesses) =
            (self.engine.flush_windows(peer, self.tokens), history.windows.accesses.len());
        let purpose = Purpose::Vouch { peer, before: 0, accesses, parts: false };
        if self.posted(result, purpose, None) {
            *self.fences.entry(peer).or_default() += 1;
        }
    }

    /// Closes the engine's window, if it has one open.
    pub fn close_window(&mut self, history: &mut History) {
        if let Some((record, window)) = history.windows.closing(self.index) {
            let request = self.engine.close_window(window, self.tokens).unwrap();
            self.posted(Ok(request), Purpose::Close { record }, None);
        }
    }
}
