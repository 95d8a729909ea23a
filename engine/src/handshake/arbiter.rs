//! Keeps one link to a route when both ends dial it at once.

use hashbrown::HashMap;
use tickwire_components::ids::Identity;

use super::Route;
use crate::trim::Trim;

/// What to do with an incoming dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Take it, and quietly drop any dial of our own on the route.
    Accept,
    /// Tell the dialler that its dial has crossed ours, or a link that is up. It stays in the
    /// dialling state, and tries again shortly unless our dial reaches it first.
    Crossed,
}

/// The state of one device's routes. Of two dials that cross, the lower identity's wins.
#[derive(Debug)]
pub struct Arbiter {
    identity: Identity,
    linked: HashMap<Route, bool>,
}

impl Arbiter {
    /// An arbiter for the engine with this identity.
    pub fn new(identity: Identity) -> Self {
        Self { identity, linked: HashMap::new() }
    }

    /// Whether to dial: not if the route is being dialled or has a link already.
    pub fn dial(&mut self, route: Route) -> bool {
        self.linked.try_insert(route, false).is_ok()
    }

    /// Judges an incoming dial. Accepting it counts as [`linked`](Self::linked).
    pub fn incoming(&mut self, route: Route) -> Verdict {
        match self.linked.get(&route) {
            Some(true) => Verdict::Crossed,
            Some(false) if self.identity < route.peer => Verdict::Crossed,
            _ => {
                self.linked(route);
                Verdict::Accept
            }
        }
    }

    /// Notes that our dial was accepted.
    pub fn linked(&mut self, route: Route) {
        self.linked.insert(route, true);
    }

    /// Notes that the route's dial has failed or that its link has ended.
    pub fn release(&mut self, route: Route) {
        self.linked.remove(&route);
        self.linked.trim();
    }
}

#[cfg(test)]
mod tests {
    use tickwire_components::link::PathId;

    use super::*;

    #[test]
    fn of_two_crossing_dials_exactly_one_is_accepted() {
        let to = |peer| Route { peer: Identity(peer), path: PathId(0), round: 0 };
        let (mut low, mut high) = (Arbiter::new(Identity(1)), Arbiter::new(Identity(2)));
        assert!(low.dial(to(2)) && high.dial(to(1)));
        assert_eq!(low.incoming(to(2)), Verdict::Crossed);
        assert_eq!(high.incoming(to(1)), Verdict::Accept);
        assert!(!high.dial(to(1)));
        high.release(to(1));
        assert!(high.dial(to(1)));
    }
}
