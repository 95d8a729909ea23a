//! A message of 5 GiB, so that neither its length nor an offset in it fits 32 bits.

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use tickwire::{Buffer, Region, Tag};

use crate::common::{Plan, assert_pattern, pattern};

const LEN: usize = 5 << 30;

/// Each end maps the same memory again and again, this much of it.
const TILE: usize = 16 << 20;

/// The tiles that have memory of their own and are checked: the ends, and around 2 and 4 GiB.
const MARKED: [usize; 6] = [0, 127, 128, 255, 256, LEN / TILE - 1];

/// `LEN` bytes of which only the marked tiles, and one more for all the others, cost memory. The
/// others alias each other, and only the engine's copies ever touch them.
fn sparse_buffer() -> Buffer {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let file: OwnedFd = memfd_create("tile", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, TILE as u64).unwrap();
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let start =
        unsafe { mmap_anonymous(ptr::null_mut(), LEN, ProtFlags::empty(), MapFlags::PRIVATE) }
            .unwrap();
    for tile in 0..LEN / TILE {
        let at = start.wrapping_byte_add(tile * TILE);
        let sharing = if MARKED.contains(&tile) { MapFlags::PRIVATE } else { MapFlags::SHARED };
        // SAFETY: it replaces a part of that mapping, to which there is no reference yet.
        unsafe { mmap(at, TILE, access, sharing | MapFlags::FIXED, &file, 0) }.unwrap();
    }
    let address = start.expose_provenance();
    // SAFETY: the region calls it once nothing uses the mapping.
    let release =
        move || unsafe { munmap(ptr::with_exposed_provenance_mut(address), LEN) }.unwrap();
    // SAFETY: the whole range is mapped, writable and the region's alone.
    unsafe { Region::from_raw(NonNull::new(start.cast()).unwrap(), LEN, release) }.into_buffer()
}

fn five_gibibytes_arrive(plan: Plan) {
    plan.pair(
        |node, peer| {
            let mut buffer = sparse_buffer();
            for tile in MARKED {
                buffer[tile * TILE..][..TILE].copy_from_slice(&pattern(tile as u64, TILE));
            }
            let send = node.send(peer, Tag(1), buffer, 0).unwrap();
            assert_eq!(node.wait(send).unwrap().result.unwrap().len, LEN);
        },
        |node, peer| {
            assert_eq!(node.probe_blocking(peer, Tag(1)).unwrap().len, LEN);
            let receive = node.recv(peer, Tag(1), sparse_buffer(), 0).unwrap();
            let done = node.wait(receive).unwrap();
            assert_eq!(done.result.unwrap().len, LEN);
            for tile in MARKED {
                let bytes = &done.buffer.bytes().unwrap()[tile * TILE..][..TILE];
                assert_pattern(bytes, tile as u64, TILE);
            }
        },
    );
}

#[test]
fn in_one_copy() {
    five_gibibytes_arrive(Plan::shm());
}

#[test]
fn through_the_ring() {
    let plan = Plan::shm().set("shm.frame_size", "64K").set("shm.ring_size", "8M");
    five_gibibytes_arrive(plan.set("shm.single_copy", false));
}
