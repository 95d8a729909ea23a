//! A collective's call, in the terms on which all ranks must agree.

use std::fmt;

use crate::Tag;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Barrier = 0,
    Broadcast = 1,
    AllGather = 2,
    AllReduce = 3,
    Finish = 4,
}

const OPERATION_BITS: u32 = 3;
const ROOT_BITS: u32 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) operation: Operation,
    pub(super) root: usize,
    /// The length of one rank's data.
    pub(super) bytes: usize,
}

impl Call {
    pub(super) fn to_words(self) -> [u64; 3] {
        [self.operation as u64, self.root as u64, self.bytes as u64]
    }

    pub(super) fn from_words([operation, root, bytes]: [u64; 3]) -> Self {
        use Operation::{AllGather, AllReduce, Barrier, Broadcast, Finish};
        let all = [Barrier, Broadcast, AllGather, AllReduce, Finish];
        Self {
            operation: all[operation as usize % all.len()],
            root: root as usize,
            bytes: bytes as usize,
        }
    }

    /// The tag of the call's data, so that calls which differ never take each other's. Rounds and
    /// successive calls need no number: two ranks' messages match in the order in which they were sent.
    pub(super) fn tag(self) -> Tag {
        let [operation, root, bytes] = self.to_words();
        Tag((bytes << ROOT_BITS | root) << OPERATION_BITS | operation)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { root, bytes, .. } = self;
        match self.operation {
            Operation::Barrier => write!(f, "barrier"),
            Operation::Finish => write!(f, "finish"),
            Operation::Broadcast => write!(f, "broadcast of {bytes} bytes from rank {root}"),
            Operation::AllGather => write!(f, "all_gather of {bytes} bytes"),
            Operation::AllReduce => write!(f, "all_reduce of {bytes} bytes"),
        }
    }
}
