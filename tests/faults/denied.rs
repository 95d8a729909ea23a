//! Shared memory under a seccomp filter, as containers have.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use tickwire::{Cause, Peer, Tag};

use crate::common::{LONG, Node, Plan, assert_received, cause_of, pattern};

fn deny_single_copy(errno: i32) {
    deny(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], errno);
}

/// Makes system calls fail with `errno` on every thread of the process.
pub fn deny(calls: &[libc::c_long], errno: i32) {
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32));
    }
    filter.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads the program, which outlives the call.
    let installed = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    assert_eq!(installed, 0, "{}", io::Error::last_os_error());
}

/// Swaps long heap buffers, and says whether any of what came went through the ring.
fn swap(node: &mut Node, peer: Peer) -> bool {
    let before = node.counters().poll.frames;
    for len in [LONG, 3 << 20] {
        let requests = [
            node.send(peer, Tag(1), pattern(1, len), 0).unwrap(),
            node.recv(peer, Tag(1), vec![0u8; len], 0).unwrap(),
        ];
        node.wait_all(&requests).unwrap().iter().for_each(|done| assert_received(done, 1, len));
    }
    node.counters().poll.frames - before > 100
}

#[test]
fn denied_from_the_start_heap_buffers_take_the_ring() {
    for errno in [libc::EPERM, libc::ENOSYS] {
        Plan::shm().each_protocol().both(move |node, peer| {
            deny_single_copy(errno);
            node.meet();
            assert!(swap(node, peer));
        });
    }
}

#[test]
fn denied_once_connected_heap_buffers_take_the_ring() {
    Plan::shm().each_protocol().both(|node, peer| {
        swap(node, peer);
        deny_single_copy(libc::EPERM);
        node.meet();
        assert!(swap(node, peer));
    });
}

#[test]
fn denied_at_one_end_messages_arrive_both_ways() {
    for connected in [false, true] {
        Plan::shm().each_protocol().both(move |node, peer| {
            if connected {
                node.greet(peer);
            }
            if node.rank == 0 {
                deny_single_copy(libc::EPERM);
            }
            node.meet();
            swap(node, peer);
        });
    }
}

#[test]
fn pool_buffers_still_take_one_copy() {
    Plan::shm().both(|node, peer| {
        deny_single_copy(libc::EPERM);
        node.meet();
        let mut buffer = node.allocate(3 << 20).unwrap();
        buffer.copy_from_slice(&pattern(1, 3 << 20));
        let send = node.send(peer, Tag(1), buffer, 0).unwrap();
        node.expect(peer, Tag(1), 1, 3 << 20);
        node.wait(send).unwrap().result.unwrap();
        assert!(node.counters().poll.frames < 100);
    });
}

#[test]
fn a_denied_step_of_a_handshake_is_reported_as_that_whichever_end_it_is() {
    let cases = [
        (0, libc::SYS_connect, libc::EACCES),
        (0, libc::SYS_sendmsg, libc::EPERM),
        (1, libc::SYS_memfd_create, libc::EPERM),
        (1, libc::SYS_fstatfs, libc::ENOSYS),
    ];
    for (rank, call, errno) in cases {
        Plan::shm().both(move |node, peer| {
            if node.rank == rank {
                deny(&[call], errno);
            }
            node.meet();
            if node.rank == 0 {
                let error = node.send_blocking(peer, Tag(1), b"x").unwrap_err();
                assert_eq!(cause_of(&error), Cause::Unreachable, "{error}");
                let words = ["denied that to the process", "denied that to the peer"][rank];
                assert!(error.to_string().contains(words), "{error}");
            }
        });
    }
}

#[test]
fn without_pidfds_peers_connect_and_a_death_is_noticed() {
    Plan::shm().victim(1).both(|node, peer| {
        // `getsockopt` is the other way to a pidfd, and the only one to the peer's id.
        deny(&[libc::SYS_pidfd_open, libc::SYS_getsockopt, libc::SYS_membarrier], libc::EPERM);
        node.meet();
        assert!(swap(node, peer));
        node.meet();
        if node.rank == 1 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .unwrap();
        }
        assert_eq!(node.await_left(peer).cause(), Cause::Died);
    });
}
